"""What the benchmarks share: running one side in a process of its own, and reading its results."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Result(NamedTuple):
    rows: list  # one for each logged step, under the keys of metrics.jsonl
    seconds: float  # of the whole command
    peak_bytes: int  # on the GPU if there is one, else of the process

    def tokens_per_s(self, tokens_per_step, warm_up):
        """Step by step, leaving out the first ones, and evaluation and saving at the end."""
        rows = [row for row in self.rows if row["step"] > warm_up]
        seconds = (row["time/step"] - row.get("time/eval", 0) - row.get("time/checkpoint", 0) for row in rows)
        return [tokens_per_step / each for each in seconds]


def run(*arguments):
    """Seconds and peak resident bytes of a Python command."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        command, env = [sys.executable, *map(str, arguments)], os.environ | {"WANDB_MODE": "offline"}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()[-3000:]}")
        return time.perf_counter() - started, usage.ru_maxrss * 1024


def _measured(arguments):
    with tempfile.TemporaryDirectory() as run_dir:
        seconds, peak = run(*arguments(run_dir))
        rows = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    return Result(rows, seconds, int(rows[-1].get("perf/gpu_memory_gb", 0) * 1e9) or peak)


def run_hydratron(*overrides):
    """Through train.py, with the default timers, wandb and checkpoint."""
    return _measured(lambda run_dir: ["train.py", "distributed.nproc=1", *overrides, f"run_dir={run_dir}"])


def run_peer(name, **settings):
    return _measured(
        lambda out: ["-m", f"benchmarks.peers.{name}", json.dumps(settings | {"out": out}, default=str)]
    )


def with_spread(values, digits=0):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
