"""Time `hydratron report` on a large made-up sweep, and Chromium on the page that it writes.

python -m benchmarks.report_size            # 20 runs of 100,000 logged steps: 3.5 GB of scratch files
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hydratron.config.schema import Config
from hydratron.metrics.summary import time_keys
from hydratron.metrics.timers import PHASES, Interval

BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def timings() -> str:
    """The rest of a row, with the keys and the digits of a real one."""
    ranks = [{phase: random.uniform(0.01, 0.02) for phase in PHASES} for _ in range(2)]
    times = time_keys([Interval(sum(phases.values()) + 0.001, phases, {}, []) for phases in ranks], 1)
    rates = ("train/lr", "train/grad_norm", "perf/tflops", "perf/mfu", "perf/wait_ratio", "perf/goodput")
    row = {"data/epoch": 0, "train/skipped": 0, "data/batch_hash": random.getrandbits(48)}
    row |= {key: random.random() for key in rates} | {"perf/tokens_per_s": 2048 / times["time/step"]}
    return json.dumps(row | times)[1:]


def write_run(folder: Path, number: int, steps: int) -> None:
    folder.mkdir()
    config = Config(seed=number).stored()
    (folder / "run.json").write_text(json.dumps({"format": 1, "starts": [{"step": 0, "config": config}]}))
    rests = [timings() for _ in range(200)]
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            loss = 2 + number / 50 + 8 * step**-0.3 + random.random() / 10
            validation = f'"val/loss": {loss}, ' if step % 100 == 0 else ""
            totals = f'"train/tokens": {2048 * step}, "perf/elapsed": {0.107 * step}'
            file.write(
                f'{{"step": {step}, "train/loss": {loss}, {validation}{totals}, {random.choice(rests)}\n'
            )


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Path(scratch)
        for number in range(arguments.runs):
            write_run(sweep / f"seed={number}", number, arguments.steps)
        size = sum(path.stat().st_size for path in sweep.glob("*/metrics.jsonl"))
        print(f"{arguments.runs} runs of {arguments.steps:,} steps: {size / 1e6:,.0f} MB of metrics")

        seconds, _ = timed(sys.executable, "-m", "hydratron", "report", sweep)
        page, peak = sweep / "report.html", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(
            f"written in {seconds:.1f} s: {page.stat().st_size / 1e6:.1f} MB; largest process {peak:.0f} MB"
        )

        if not (browser := shutil.which("chromium")):
            sys.exit("chromium is not on PATH, so opening the page was not timed")
        flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={sweep / 'profile'}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        seconds, dom = timed(browser, *flags, "--dump-dom", page.as_uri())
        print(
            f"opened in {seconds:.1f} s with the browser's start: {dom.count('chart js-plotly-plot')} charts"
        )


if __name__ == "__main__":
    main()
