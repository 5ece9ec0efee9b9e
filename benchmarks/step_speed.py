"""Training speed and peak memory with AdamW, beside the peers: same model, rows and threads.

Hydratron runs in its default precision, and each peer is reported in its faster one.

python -m benchmarks.step_speed [--shapes vocabulary long] [--peers trainer megatron]
"""

import argparse
import itertools
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.precision import default_precision, peer_precisions, product_flops
from benchmarks.running import print_header, print_row, run_hydratron, run_peer, with_spread
from hydratron.config.compose import compose
from hydratron.config.schema import ModelConfig
from hydratron.metrics.devices import find_gpu
from hydratron.model.description import describe
from hydratron.model.kernels.matmul import project

WARM_UP = 2
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_key_value_heads": 4,
    "max_position_embeddings": 16384,
}


class Shape(NamedTuple):
    preset: str
    changes: dict
    seq_len: int
    batch: int
    steps: int
    peer_micro_batch: int = 0  # the whole batch; Hydratron chooses its own


WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
SHAPES = {
    "vocabulary": Shape("tiny", SMALL | {"vocab_size": 49152}, 256, 8, 6),
    "wide": Shape("tiny", WIDE | {"vocab_size": 4096}, 512, 2, 4),
    "long": Shape("tiny", SMALL | {"vocab_size": 4096}, 2048, 2, 6),
    "135m": Shape("135m", {}, 512, 2, 3),
    "moe": Shape("moe", {"vocab_size": 4096}, 256, 8, 24),
    "1b": Shape("1b", {}, 4096, 16, 10, peer_micro_batch=2),
    **{f"seq{n}": Shape("tiny", SMALL | {"vocab_size": 4096}, n, 1, 1) for n in (2048, 4096, 8192, 16384)},
}
PEERS = {"trainer": ("trainer", {}), "compiled": ("trainer", {"compile": True}), "megatron": ("megatron", {})}


def write_model(folder, preset, changes):
    (folder / "config.json").write_text(json.dumps(compose([f"model={preset}"]).model.config | changes))
    return describe(ModelConfig(), folder).arch


def peak_flops(precision):
    """A known GPU's published peak; else the best large product that we can measure."""
    if torch.cuda.is_available() and (gpu := find_gpu(torch.cuda.get_device_name())):
        return 1e12 * (gpu.bf16_tflops if precision == "bf16" else gpu.fp32_tflops)
    return product_flops(precision, 2048, (project, torch.mm))


def measure(shape, peers, repeats, folder):
    """The runs of each side in each precision, and the FLOPs of a token."""
    steps = WARM_UP + shape.steps
    arch = write_model(folder, shape.preset, shape.changes)
    rows = np.random.default_rng(0).integers(1, arch.vocab, (steps * shape.batch, shape.seq_len))
    np.save(train := folder / "train.npy", rows)
    ours = f"""model=hf model.path={folder} model.pretrained=false data=tokens data.path={train}
        data.val_fraction=0 optim=adamw optim.lr=1e-3 trainer.steps={steps} trainer.global_batch={shape.batch}
        trainer.log_every=1""".split()
    theirs = {"model": folder, "train": train, "steps": steps, "batch": shape.batch}
    theirs["micro_batch"] = shape.peer_micro_batch or shape.batch
    results = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):  # in turn, so that a slow minute hits all sides
        results["hydratron"][default_precision()].append(run_hydratron(*ours))
        for peer, precision in itertools.product(peers, peer_precisions()):
            name, options = PEERS[peer]
            results[peer][precision].append(run_peer(name, **theirs, **options, precision=precision))
    return results, arch.flops_per_token(shape.seq_len)


def rates(shape, runs):
    return [rate for run in runs for rate in run.tokens_per_s(shape.batch * shape.seq_len, WARM_UP)]


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b"] if gpu else list(SHAPES)[:5])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    peak = peak_flops(default_precision())
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, peak {peak / 1e9:,.0f} GFLOP/s")
    print_header(
        "shape",
        "side",
        "precision",
        "tokens/s: median (range)",
        "Hydratron's ratio",
        "share of peak",
        "peak GB",
    )
    for name in args.shapes:
        shape, medians = SHAPES[name], []
        with tempfile.TemporaryDirectory() as scratch:
            results, flops = measure(shape, args.peers, args.repeats, Path(scratch))
        for side, tried in results.items():
            precision, runs = max(tried.items(), key=lambda item: statistics.median(rates(shape, item[1])))
            medians.append(statistics.median(rates(shape, runs)))
            ratio, share = f"{medians[0] / medians[-1]:.2f}", f"{medians[-1] * flops / peak:.0%}"
            memory = f"{max(run.peak_bytes for run in runs) / 1e9:.2f}"
            print_row(name, side, precision, with_spread(rates(shape, runs)), ratio, share, memory)


if __name__ == "__main__":
    main()
