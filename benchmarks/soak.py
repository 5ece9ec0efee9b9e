"""Kill a run again and again at random moments; its final weights must equal an uninterrupted run's.

    python -m benchmarks.soak [--kills 100]

Every step is saved, so many kills land inside a save. Each kill is a SIGKILL: to one rank, which the elastic
agent then restarts, or to the launcher or the whole process group, after which the command is repeated.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

TRAIN = [sys.executable, str(Path(__file__).parent.parent / "train.py")]
SETTINGS = """trainer.steps=100000 trainer.global_batch=4 trainer.log_every=1 trainer.eval_every=50
trainer.eval_batches=1 data.seq_len=32 model.config.num_hidden_layers=2 optim.warmup=20 wandb.mode=disabled
distributed.nproc=2 distributed.zero=true checkpoint.keep=2""".split()  # noqa: SIM905


def ranks_of(launcher):
    servers = [
        child for child in psutil.Process(launcher.pid).children() if "forkserver" in str(child.cmdline())
    ]
    return [rank for server in servers for rank in server.children()]


def starts_logged(run_dir):
    log = run_dir / "train.log"
    return log.read_text().count("run_dir:") if log.exists() else 0


def kill_repeatedly(run_dir, kills, rng):
    counts, launcher = Counter(), None
    command = [
        *TRAIN,
        *SETTINGS,
        "checkpoint.every=1",
        f"distributed.max_restarts={kills}",
        f"run_dir={run_dir}",
    ]
    for kill in range(1, kills + 1):
        starts = starts_logged(run_dir)
        if launcher is None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            launcher = subprocess.Popen(command, start_new_session=True, **quiet)
        while starts_logged(run_dir) == starts:
            if launcher.poll() is not None:
                sys.exit(f"the run did not come back:\n{launcher.stderr.read().decode()}")
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1))
        target = "group" if kill == kills else rng.choices(["rank", "launcher", "group"], [6, 1, 1])[0]
        counts["inside a save"] += any(run_dir.glob("checkpoints/*.partial"))
        counts[target] += 1
        if target == "rank":
            rng.choice(ranks_of(launcher)).kill()
        else:
            with suppress(ProcessLookupError):
                os.kill(-launcher.pid if target == "group" else launcher.pid, signal.SIGKILL)
            launcher.communicate()
            launcher = None
        print(f"\r{kill} kills", end="", flush=True)
    return counts


def finish(run_dir, step):
    """The run's results up to `step`, and the bytes of its weights there."""
    subprocess.run(
        [*TRAIN, *SETTINGS, f"trainer.stop_at={step}", f"run_dir={run_dir}"], check=True, capture_output=True
    )
    subprocess.run(
        [sys.executable, "-m", "hydratron", "export", run_dir, run_dir / "hf"],
        check=True,
        capture_output=True,
    )
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    results = [
        {key: row[key] for key in row if key.startswith(("step", "train/", "val/", "data/"))} for row in rows
    ]
    return results, (run_dir / "hf/model.safetensors").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        killed, whole = Path(scratch, "killed"), Path(scratch, "whole")
        counts = kill_repeatedly(killed, args.kills, random.Random(args.seed))
        step = (killed / "metrics.jsonl").read_text().count("\n") + 5
        same = finish(killed, step) == finish(whole, step)
        damaged = len(list(killed.glob("checkpoints/*.damaged*")))
    print(f": {dict(counts)}\n{step} steps, {damaged} damaged checkpoints")
    print("weights and metrics are identical" if same else "THE RUNS DIFFER")
    sys.exit(not same or damaged > 0)


if __name__ == "__main__":
    main()
