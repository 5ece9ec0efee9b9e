"""Saving and loading a checkpoint of 1.6 GB (135M parameters with AdamW's state), beside the stock code.

python -m benchmarks.checkpoint_io [--folder DIR]
"""

import argparse
import importlib
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint import FileSystemReader

from benchmarks.running import print_header, print_row, with_spread
from hydratron.checkpoint.retention import Retention
from hydratron.checkpoint.save import Saver
from hydratron.checkpoint.state import TrainState
from hydratron.config.compose import compose
from hydratron.config.layout import Layout
from hydratron.engine.env import init_env
from hydratron.engine.ranks import joined, split_into_groups
from hydratron.metrics.timers import Timers
from hydratron.model.description import describe
from hydratron.model.parallel import ParallelModel
from hydratron.model.weight_sources import random_weights
from hydratron.optim.optimizer import Optimizer
from hydratron.run.checkpoints import find_damage, step_folder

REPEATS = 5


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def extra_memory(action):
    """The most that this process grows while `action` runs."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample).start()
    action()
    done.set()
    return max(samples) - samples[0]


def evict(folder):
    for path in folder.glob("*.distcp"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_saving(root, state):
    saver, stalls = Saver(Retention(root, "benchmark", 1), state, {}), []
    saver.reserve()
    saver.wait()  # the steps before a first checkpoint
    for step in range(1, REPEATS + 2):
        stalls.append(
            timed(saver.begin, step, True) + timed(saver.commit, {"step": step, "run_id": "benchmark"})
        )
        saver.wait()
    tensors = [
        tensor for shard in state.weights.shards for tensor in (shard.precise, *shard.moments.values())
    ]
    stock = []
    for _ in range(REPEATS):
        sharded = {
            str(n): dist_checkpointing.ShardedTensor.from_rank_offsets(str(n), t)
            for n, t in enumerate(tensors)
        }
        with tempfile.TemporaryDirectory(dir=root) as folder:
            stock.append(timed(dist_checkpointing.save, sharded, folder))
    print_header("saving", "seconds that training waits", "share of Megatron's")
    for name, seconds in (
        ("Megatron, synchronous", stock),
        ("Hydratron, first", stalls[:1]),
        ("Hydratron, later", stalls[1:]),
    ):
        print_row(
            name, with_spread(seconds, 2), f"{statistics.median(seconds) / statistics.median(stock):.1%}"
        )
    return step_folder(root, REPEATS + 1)


def measure_loading(folder, state):
    ours = FileSystemReader.read_data

    def read(method):
        """Seconds inside `read_data`. Planning, which is the same for both readers, is left out."""
        seconds = []

        def read_data(*arguments):
            started, future = time.perf_counter(), method(*arguments)
            seconds.append(time.perf_counter() - started)
            return future

        FileSystemReader.read_data = read_data
        state.load(folder, {"step": 1, "guard": state.optimizer.guard.state_dict()})
        return sum(seconds)

    actions = {
        "Hydratron's reader": lambda: read(ours),
        "stock reader": lambda: read(ours.__wrapped__),
        "checksums alone": lambda: timed(find_damage, folder),
        "a resume: checksums, planning and reading": lambda: timed(find_damage, folder) + timed(read, ours),
    }
    print_header("loading", "warm seconds", "cold seconds", "extra MB")
    warm, cold = ({name: [] for name in actions} for _ in range(2))
    memory = {name: extra_memory(action) for name, action in actions.items()}
    for _ in range(REPEATS):
        for name, action in actions.items():
            evict(folder)
            cold[name].append(action())
            warm[name].append(action())
    for name in actions:
        print_row(name, with_spread(warm[name], 2), with_spread(cold[name], 2), f"{memory[name] / 1e6:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    args = parser.parse_args()
    importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")  # for init_env to adapt
    init_env()
    cfg = compose(["model=135m", "optim=adamw", "trainer.precision=fp32"])
    model = describe(cfg.model, None)
    with joined(600) as ranks, tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        split_into_groups(Layout(), ranks)
        built = ParallelModel(cfg, model, Layout(), 128, ranks, Timers())
        state = TrainState(built.weights, Optimizer(cfg.optim, built, None), {}, Layout(), ranks)
        built.weights.fill(random_weights(model.arch, 0))
        for shard in built.weights.shards:
            for moment in shard.moments.values():
                moment.copy_(shard.precise)  # not zeros, which a disk may store for free
        measure_loading(measure_saving(Path(scratch, "checkpoints"), state), state)


if __name__ == "__main__":
    main()
