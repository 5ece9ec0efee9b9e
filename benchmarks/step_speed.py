"""Training speed and peak memory with AdamW, beside the peers: same model, rows, precision and threads.

python -m benchmarks.step_speed [--shapes vocabulary long] [--peers trainer megatron]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.running import print_header, print_row, run_hydratron, run_peer, with_spread
from hydratron.config.compose import compose
from hydratron.config.schema import ModelConfig
from hydratron.metrics.devices import find_gpu
from hydratron.model.description import describe
from hydratron.model.matmul import project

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


SHAPES = {
    "vocabulary": Shape("tiny", SMALL | {"vocab_size": 49152}, 256, 8, 6),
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and (gpu := find_gpu(torch.cuda.get_device_name())):
        return 1e12 * (gpu.bf16_tflops if precision == "bf16" else gpu.fp32_tflops)
    matrix, times = (
        torch.randn(2048, 2048, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        [],
    )
    for product in [project, torch.mm] * 8:
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def measure(shape, peers, precision, repeats, folder):
    steps = WARM_UP + shape.steps
    arch = write_model(folder, shape.preset, shape.changes)
    rows = np.random.default_rng(0).integers(1, arch.vocab, (steps * shape.batch, shape.seq_len))
    np.save(train := folder / "train.npy", rows)
    ours = f"""model=hf model.path={folder} model.pretrained=false data=tokens data.path={train}
        data.val_fraction=0 optim=adamw optim.lr=1e-3 trainer.steps={steps} trainer.global_batch={shape.batch}
        trainer.log_every=1 trainer.precision={precision}""".split()
    theirs = {"model": folder, "train": train, "steps": steps, "batch": shape.batch, "precision": precision}
    theirs["micro_batch"] = shape.peer_micro_batch or shape.batch
    results = {side: [] for side in ["hydratron", *peers]}
    for _ in range(repeats):  # in turn, so that a slow minute hits all sides
        results["hydratron"].append(run_hydratron(*ours))
        for peer in peers:
            results[peer].append(run_peer(PEERS[peer][0], **theirs, **PEERS[peer][1]))
    return results, arch.flops_per_token(shape.seq_len)


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b"] if gpu else list(SHAPES)[:4])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if gpu else "fp32")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    peak = peak_flops(args.precision)
    print(
        f"{torch.cuda.get_device_name() if gpu else 'CPU'}, {args.precision}, peak {peak / 1e9:,.0f} GFLOP/s"
    )
    print_header("shape", "side", "tokens/s: median (range)", "Hydratron's ratio", "share of peak", "peak GB")
    for name in args.shapes:
        shape, medians = SHAPES[name], []
        with tempfile.TemporaryDirectory() as scratch:
            results, flops = measure(shape, args.peers, args.precision, args.repeats, Path(scratch))
        for side, runs in results.items():
            rates = [rate for run in runs for rate in run.tokens_per_s(shape.batch * shape.seq_len, WARM_UP)]
            medians.append(statistics.median(rates))
            ratio, share = f"{medians[0] / medians[-1]:.2f}", f"{medians[-1] * flops / peak:.0%}"
            print_row(
                name,
                side,
                with_spread(rates),
                ratio,
                share,
                f"{max(run.peak_bytes for run in runs) / 1e9:.2f}",
            )


if __name__ == "__main__":
    main()
