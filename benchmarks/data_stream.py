"""Measures the data stream on Falcon shards of made-up tokens.

    python -m benchmarks.data_stream                      # everything; about 2 GB of temporary files
    python -m benchmarks.data_stream throughput --peer-python /path/to/python/with/litdata
    python -m benchmarks.data_stream --scale 0.05         # a quick check that it works

Every measurement runs in a process of its own, with the files in the page cache. Imports are not timed.
Hydratron's clock starts before the corpus is listed, and covers worker start-up, conversion, shuffling,
int64 tokens, labels and the batch digest. The peer is timed on chunks that it converted beforehand.
"""

import argparse
import copy
import json
import pickle
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

SEQ_LEN, VOCAB, BATCH = 2048, 32_000, 32


def write_corpus(folder: Path, shards: int, rows: int) -> None:
    """Ids follow Zipf's law as in text, which matters: small integers unpickle faster."""
    folder.mkdir()
    random = np.random.default_rng(0)
    ids = np.arange(VOCAB).astype(object)  # shared integers keep this process small; the pickle is the same
    names = [f"{number:05}.pkl" for number in range(shards + 1)]
    for name, count in zip(names, [rows] * shards + [2], strict=True):
        table = [ids[(VOCAB ** random.random(SEQ_LEN)).astype(int)].tolist() for _ in range(count)]
        with (folder / name).open("wb") as file:
            pickle.dump(table, file)
    (folder / "meta.json").write_text(json.dumps(names))


def training_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.pkl"))[:-1]


def baseline(folder: Path, rows: int) -> dict:
    """The usual iterator: unpickle a shard, then make a tensor and a copy of each row."""
    import torch

    start = time.perf_counter()
    for path in training_files(folder):
        for row in pickle.loads(path.read_bytes()):
            copy.deepcopy(torch.tensor(row, dtype=torch.int64))
    return {"seconds": time.perf_counter() - start}


def hydratron(folder: Path, rows: int, rank: int = 0, world_size: int = 1) -> dict:
    import psutil

    from hydratron.config.data import DataConfig
    from hydratron.data import Corpus

    cfg = DataConfig(kind="falcon", path=str(folder / "meta.json"), cache_dir=str(folder / "cache"))
    start = time.perf_counter()
    with Corpus(cfg, vocab_size=VOCAB, seed=0) as corpus:
        stream = corpus.stream(BATCH, rank, world_size)
        for _ in range(rows // BATCH):
            next(stream)
        stream.state_dict()
        seconds, memory = time.perf_counter() - start, psutil.Process().memory_info().rss
    return {"seconds": seconds, "memory": memory}


def whole_pickle(folder: Path, rows: int) -> dict:
    pickle.loads(training_files(folder)[0].read_bytes())
    return {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def litdata_convert(folder: Path, rows: int) -> dict:
    import torch
    from litdata.streaming import Cache, TokensLoader

    start = time.perf_counter()
    cache = Cache(str(folder / "litdata"), chunk_size=SEQ_LEN * 8192, item_loader=TokensLoader())
    for number, path in enumerate(training_files(folder)):
        cache[number] = torch.from_numpy(np.array(pickle.loads(path.read_bytes()), np.int32).ravel())
    cache.done()
    cache.merge()
    return {"seconds": time.perf_counter() - start}


def litdata(folder: Path, rows: int) -> dict:
    import torch
    from litdata import StreamingDataset, TokensLoader

    start = time.perf_counter()
    dataset = StreamingDataset(str(folder / "litdata"), item_loader=TokensLoader(SEQ_LEN), shuffle=True)
    seen, batch = 0, []
    for row in dataset:  # in this process: its loader's workers only add copying
        batch.append(row)
        if len(batch) == BATCH:
            seen, batch = seen + len(torch.stack(batch).long()), []
    assert seen == rows, f"the peer gave {seen} of {rows} rows"
    return {"seconds": time.perf_counter() - start}


TASKS = {task.__name__: task for task in (baseline, hydratron, whole_pickle, litdata_convert, litdata)}


def start(task: str, folder: Path, *numbers: int, python: str = sys.executable) -> subprocess.Popen:
    command = [python, __file__, "--task", task, str(folder), *map(str, numbers)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def result(process: subprocess.Popen) -> dict:
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{process.args} failed")
    return json.loads(output.splitlines()[-1])


def measure(task: str, folder: Path, rows: int, *, cold: bool = False, python: str = sys.executable) -> dict:
    """The median of three runs."""
    runs = []
    for _ in range(3):
        if cold:
            shutil.rmtree(folder / "cache", ignore_errors=True)
        runs.append(result(start(task, folder, rows, python=python)))
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def throughput(work: Path, options: argparse.Namespace) -> None:
    folder, shards, per_shard = work / "throughput", 16, BATCH * max(1, round(64 * options.scale))
    write_corpus(folder, shards, per_shard)
    rows = shards * per_shard
    runs = {
        "baseline": measure("baseline", folder, rows),
        "Hydratron, first pass": measure("hydratron", folder, rows, cold=True),
        "Hydratron, cached": measure("hydratron", folder, rows),
    }
    if python := options.peer_python:
        converting = result(start("litdata_convert", folder, rows, python=python))["seconds"]
        reading = measure("litdata", folder, rows, python=python)
        runs["litdata, converting in one process and reading"] = {"seconds": converting + reading["seconds"]}
        runs["litdata, converted"] = reading
    print(
        f"\nOne shuffled epoch of {rows * SEQ_LEN / 1e6:.0f}M tokens in {shards} shards, batches of {BATCH}"
    )
    for name, run in runs.items():
        speed, ratio = rows * SEQ_LEN / run["seconds"] / 1e6, runs["baseline"]["seconds"] / run["seconds"]
        print(f"  {name:48} {speed:8.1f}M tokens/s {ratio:7.1f}x")


def shard_count(work: Path, options: argparse.Namespace) -> None:
    print("\nTime to the first batch and a state, and the training process's memory")
    write_corpus(work / "one", 1, max(BATCH, round(512 * options.scale)))
    shard, validation = sorted((work / "one").glob("*.pkl"))
    for count in (50, 5000):
        folder, names = work / f"count-{count}", [f"{number:05}.pkl" for number in range(count)]
        folder.mkdir()
        for name in names:
            (folder / name).hardlink_to(shard)  # distinct shards to the stream, without the disk space
        (folder / "meta.json").write_text(json.dumps([*names, str(validation)]))
        cold, warm = measure("hydratron", folder, BATCH, cold=True), measure("hydratron", folder, BATCH)
        print(
            f"  {count:5} shards: {cold['seconds']:.3f} s uncached, {warm['seconds']:.3f} s cached, "
            f"{cold['memory'] / 2**20:.0f} MiB"
        )


def memory(work: Path, options: argparse.Namespace) -> None:
    import psutil

    folder, rows = work / "memory", max(BATCH, round(100e6 * options.scale / SEQ_LEN))
    write_corpus(folder, 1, rows)
    print(
        f"\nPeak resident memory of all workers, converting one pickle of {rows * SEQ_LEN / 1e6:.0f}M tokens"
    )
    for world_size in (1, 4):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        ranks = [start("hydratron", folder, BATCH, rank, world_size) for rank in range(world_size)]
        peak = 0
        while running := [rank for rank in ranks if rank.poll() is None]:
            with suppress(psutil.NoSuchProcess):
                workers = [worker for rank in running for worker in psutil.Process(rank.pid).children()]
                peak = max(peak, sum(worker.memory_info().rss for worker in workers))
            time.sleep(0.02)
        own = max(result(rank)["memory"] for rank in ranks)
        print(f"  {world_size} rank(s): {peak / 2**20:.0f} MiB, beside {own / 2**20:.0f} MiB in each rank")
    plain = result(start("whole_pickle", folder, rows))["memory"]
    print(f"  pickle.load, which the usual iterator runs in each rank: {plain / 2**20:.0f} MiB")


def main() -> None:
    parts = {part.__name__: part for part in (throughput, shard_count, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all of them")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of the shards")
    parser.add_argument("--peer-python", help="an interpreter that has litdata")
    parser.add_argument("--task", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        name, folder, *numbers = options.task
        print(json.dumps(TASKS[name](Path(folder), *map(int, numbers))))
        return
    for name in [options.part] if options.part else parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](Path(work), options)


if __name__ == "__main__":
    main()
