"""The commands as users type them."""

import json
import re
import socket

import pytest

from hydratron.metrics.timers import PHASES
from tests.support import (
    QUIET,
    assert_same_numbers,
    command,
    hydratron,
    read_metrics,
    sabotaged,
    train,
    wandb_records,
)

DESIGN_KEYS = {
    *("step", "train/lr", "train/tokens", "train/loss", "val/loss", "train/grad_norm", "data/batch_hash"),
    *(f"time/{phase}" for phase in ("step", *PHASES, "other")),
    *("perf/tokens_per_s", "perf/tflops", "perf/wait_ratio", "perf/goodput"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_demo_learns_and_its_run_serves_the_other_commands(tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/brief.yaml").write_text(
        "# @package _global_\ndefaults: [tiny]\n"
        "trainer: {steps: 40, eval_every: 20, eval_batches: 2, global_batch: 8}\n"
    )
    status, output = hydratron("train", "--config-dir", "mine", "+experiment=brief", cwd=tmp_path)
    assert status == 0, output
    assert all(text in output for text in ("40/40", "Where the time went", "wandb sync")), output
    assert "Warning" not in output
    (run_dir,) = tmp_path.glob("outputs/*/*")
    assert {".hydra", "train.log", "metrics.jsonl", "wandb", "checkpoints"} <= {
        path.name for path in run_dir.iterdir()
    }
    rows = read_metrics(run_dir)
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] < 7.6  # a uniform guess
    assert rows[-1]["val/loss"] < rows[1]["val/loss"]
    assert rows[-1].keys() >= DESIGN_KEYS
    assert "perf/mfu" not in rows[-1]

    status, output = hydratron("generate", run_dir, "def main", "--max-tokens=8")
    assert status == 0, output
    assert output.startswith("def main")
    assert len(output.strip()) > len("def main")


def test_batch_shows_the_rows_that_a_step_trained_on(small, corpus, tmp_path):
    train(tmp_path, *small, "data.shuffle=false", "trainer.stop_at=1")
    train(tmp_path, *small, "data.shuffle=false", "trainer.global_batch=2")
    status, output = hydratron("batch", tmp_path, 3, "--full")
    assert status == 0, output
    assert re.findall(r"(\d+\.pkl), row (\d)", output) == [("05.pkl", "0"), ("05.pkl", "1")]
    assert [json.loads(line) for line in output.splitlines()[1::2]] == corpus.train[10:12]


def test_under_torchrun_there_is_one_folder_one_bar_and_one_wandb_run(small, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = *QUIET, *small, "wandb.mode=offline"
    status, output = command(*arguments, launcher=[*torchrun, f"--master-port={free_port()}"], cwd=tmp_path)
    assert status == 0, output
    (run_dir,) = tmp_path.glob("outputs/*/*")
    assert output.count("6/6") == output.count("Where the time went") == len(wandb_records(run_dir)) == 1
    assert_same_numbers(read_metrics(run_dir), train(tmp_path / "alone", *small))


def test_a_delay_shows_in_its_phase_and_names_its_rank(small, tmp_path):
    code = """
from hydratron.model.gpt import Gpt
real_forward = Gpt.forward
Gpt.forward = lambda *arguments: time.sleep(0.5 * rank()) or real_forward(*arguments)
"""
    settings = "distributed.nproc=2", "timers=trace", "trainer.steps=3", f"run_dir={tmp_path / 'run'}"
    status, output = command(*QUIET, *small, *settings, script=sabotaged(tmp_path, code))
    assert status == 0, output
    row = read_metrics(tmp_path / "run")[1]
    assert row["time_min/forward"] < 0.5 <= row["time_max/forward"]
    assert (row["slowest_rank/forward"], row["slowest_rank/grad_sync"]) == (1, 0)
    assert sum(row[f"time/{phase}"] for phase in (*PHASES, "other")) == pytest.approx(row["time/step"])
    assert row["time/grad_sync/all-grads-sync"] > 0  # one of Megatron's own timers

    events = json.loads((tmp_path / "run/trace.json").read_text())
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == {"rank 0", "rank 1"}
    delayed = [event["pid"] for event in events if event["name"] == "forward-compute" and event["dur"] >= 5e5]
    assert delayed.count(1) == 4  # three steps and one evaluation
