"""All but the training step: start-up, the timers, and evaluating, importing and exporting SmolLM2-135M.

python -m benchmarks.overheads
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from benchmarks.precision import peer_precisions
from benchmarks.running import ROOT, print_header, print_row, run, run_hydratron, with_spread
from hydratron.metrics.timers import PHASES, Timers

MODEL, ROWS, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M", 8, 512
BARE_IMPORTS = "import torch, megatron.core.models.gpt, hydra, wandb; from transformers import AutoTokenizer"
WITH_TRANSFORMERS = """
import json, sys, time, numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=getattr(torch, sys.argv[4]))
loaded = time.time()
with torch.no_grad():
    for rows in torch.from_numpy(numpy.load(sys.argv[2])).split(4):
        model(rows, labels=rows)
open(sys.argv[3], "w").write(json.dumps([loaded, time.time() - loaded]))
"""
RESAVE = """
import sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def until_first_step(run_dir, *overrides):
    """Seconds from typing the command to the beginning of its first step or evaluation, and that row."""
    command = [sys.executable, "train.py", "wandb.mode=offline", "trainer.log_every=1", *overrides]
    metrics, started = run_dir / "metrics.jsonl", time.perf_counter()
    with subprocess.Popen([*command, f"run_dir={run_dir}"], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size) and process.poll() is None:
            time.sleep(0.01)
        seconds = time.perf_counter() - started
    row = json.loads(metrics.read_text().splitlines()[0])
    return seconds - row["time/step"], row


def until_printed(code):
    """Like the above, this leaves out the time that Python takes to exit."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-uW", "ignore", "-c", f"{code}; print()"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        return time.perf_counter() - started


def timers_per_step():
    """The calls that a step with one micro-batch makes at the default level, and reading them."""
    timers = Timers()

    def step():
        with timers.gaps("wait"):
            for name in "data", "grad_sync", "data", "optimizer", "optimizer", "grad_sync", "optimizer":
                with timers.phase(name):
                    pass
            for name in "forward-backward", "forward-compute", "backward-compute", *["all-grads-sync"] * 5:
                timers(name).start()
                timers(name).stop()
        timers.collect()

    return timeit.timeit(step, number=1000) / 1000


def measure_tiny(folder):
    rows = run_hydratron("+experiment=tiny", "trainer.steps=60").rows  # also fills the cache
    step = sum(row["time/step"] for row in rows)
    print_row("timers' share of a step of `tiny`", f"{timers_per_step() * len(rows) / step:.2%}", "")
    print_row(
        "named phases' share", f"{sum(row[f'time/{p}'] for row in rows for p in PHASES) / step:.1%}", ""
    )
    brief = "+experiment=tiny", "trainer.steps=2", "trainer.eval_batches=1"
    pairs = [(until_first_step(folder / str(n), *brief)[0], until_printed(BARE_IMPORTS)) for n in range(3)]
    print_row(
        "seconds to the first step; bare imports",
        *(with_spread(side, 1) for side in zip(*pairs, strict=True)),
    )


def measure_real_model(folder):
    for name in "train.npy", "val.npy":
        np.save(folder / name, np.random.default_rng(0).integers(1, 49152, (ROWS, SEQ_LEN)))
    data = "data=tokens", f"data.path={folder / 'train.npy'}", f"data.val_path={folder / 'val.npy'}"
    settings = "model=hf", f"model.path={MODEL}", "trainer.steps=0", f"trainer.global_batch={ROWS}"
    ready, row = until_first_step(folder / "run", *settings, *data)
    times = []
    for precision in peer_precisions():  # each figure is the better of them
        started, dtype = time.time(), {"fp32": "float32", "bf16": "bfloat16"}[precision]
        run("-c", WITH_TRANSFORMERS, MODEL, folder / "val.npy", folder / "times.json", dtype)
        loaded, evaluating = json.loads((folder / "times.json").read_text())
        times.append((loaded - started, evaluating))
    loading, evaluating = map(min, zip(*times, strict=True))
    print_row("seconds until the model is imported", f"{ready:.1f}", f"{loading:.1f}")
    print_row(
        "evaluation, tokens/s", *(f"{ROWS * SEQ_LEN / each:,.0f}" for each in (row["time/eval"], evaluating))
    )
    exported = run("-m", "hydratron", "export", folder / "run", folder / "ours")[0]
    print_row(
        "seconds to export; to load and save",
        f"{exported:.1f}",
        f"{run('-c', RESAVE, folder / 'ours', folder / 'theirs')[0]:.1f}",
    )


if __name__ == "__main__":
    print_header("what", "Hydratron", "transformers, or bare")
    with tempfile.TemporaryDirectory() as scratch:
        measure_tiny(Path(scratch))
        measure_real_model(Path(scratch))
