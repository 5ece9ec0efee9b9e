"""Signals, kills, crashes and bad numbers, in real commands with real ranks."""

import os
import re
import signal

import psutil
import pytest
import torch

from hydratron.errors import UserError
from hydratron.model.parallel import ParallelModel
from hydratron.run.stopping import catching_signals
from tests.support import (
    QUIET,
    assert_same_numbers,
    command,
    exported,
    finish,
    read_metrics,
    sabotaged,
    start,
    train,
    wait_for,
)

TWO = "distributed.nproc=2"
# Runs `action(step)` in each rank as a training step begins.
AT_EACH_STEP = """
from hydratron.train.step import TrainStep
real_run, steps = TrainStep.run, []
def run(self, *arguments):
    steps.append(1)
    action(len(steps))
    return real_run(self, *arguments)
TrainStep.run = run
"""


def has_logged(run_dir, rows):
    return lambda: (path := run_dir / "metrics.jsonl").exists() and path.read_text().count("\n") >= rows


def rank_processes(launcher):
    server = next(
        child for child in psutil.Process(launcher.pid).children() if "forkserver" in str(child.cmdline())
    )
    return sorted(server.children(), key=lambda process: process.pid)


@pytest.mark.parametrize(
    ("nproc", "target", "number"),
    [
        (1, "group", signal.SIGINT),
        (2, "launcher", signal.SIGTERM),
        (2, "rank", signal.SIGUSR1),
        (2, "group", signal.SIGINT),
        pytest.param(2, "group", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(2, "group", signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_one_step_on_all_ranks(nproc, target, number, small, tmp_path):
    run = [*small, "trainer.steps=100000", f"distributed.nproc={nproc}"]
    process = start(*QUIET, *run, f"run_dir={tmp_path / 'run'}")
    wait_for(has_logged(tmp_path / "run", 2), process)
    pid = {
        "group": lambda: -process.pid,
        "launcher": lambda: process.pid,
        "rank": lambda: rank_processes(process)[1].pid,
    }
    os.kill(pid[target](), number)
    status, output = finish(process)
    last = read_metrics(tmp_path / "run")[-1]["step"]
    assert status == 0, output
    assert f"{'Ctrl-C' if number == signal.SIGINT else number.name}: saved step {last} and stopped" in output
    assert output.count("Ctrl-C again stops at once") == (number == signal.SIGINT)
    assert "Traceback" not in output
    until = f"trainer.stop_at={last + 2}"
    assert_same_numbers(
        train(tmp_path / "run", *run, until), train(tmp_path / "whole", *run, until), tolerance=0
    )


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_long_conversion_is_announced_and_ctrl_c_ends_it_at_once(nproc, small, tmp_path):
    code = """
from hydratron import waiting
from hydratron.data.cache.converter import Cache
def never_finish(self, job):
    while not self._closed:
        time.sleep(0.01)
waiting.FIRST_SECONDS, Cache._convert = 0, never_finish
"""
    run = [
        *small,
        f"distributed.nproc={nproc}",
        f"data.cache_dir={tmp_path}/cache",
        f"run_dir={tmp_path}/run",
    ]
    process = start(*QUIET, *run, script=sabotaged(tmp_path, code))
    assert re.fullmatch(r"converting .*\.pkl into the cache \.\.\.\n", process.stdout.readline())
    os.killpg(process.pid, signal.SIGINT)
    status, output = finish(process)
    assert status == 130 and "Traceback" not in output, output
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("nproc", [1, 2])
def test_ctrl_c_saves_although_it_also_ends_the_reader_of_the_output(nproc, small, tmp_path):
    process = start(
        *QUIET, *small, "trainer.steps=100000", f"distributed.nproc={nproc}", f"run_dir={tmp_path}"
    )
    wait_for(has_logged(tmp_path, 2), process)
    process.stdout.close()
    wait_for(has_logged(tmp_path, len(read_metrics(tmp_path)) + 3), process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 0
    assert (tmp_path / f"checkpoints/step_{read_metrics(tmp_path)[-1]['step']:08d}").is_dir()


def test_ctrl_c_before_the_ranks_exist_trains_nothing(small, tmp_path):
    code = """
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent as Agent
real_start = Agent._start_workers
Agent._start_workers = lambda *arguments: os.killpg(0, 2) or time.sleep(1) or real_start(*arguments)
"""
    status, output = run_sabotaged(code, tmp_path, *small, "distributed.max_restarts=1")
    assert (status, output) == (130, "interrupted; whatever was saved before is intact\n")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_an_error_in_the_wake_of_ctrl_c_is_no_error():
    with pytest.raises(KeyboardInterrupt), catching_signals():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            raise RuntimeError("half set up")


def test_the_time_limit_saves_and_stops(small, tmp_path):
    assert len(train(tmp_path, *small, TWO, "trainer.time_limit=0.001")) == 1
    assert (tmp_path / "checkpoints/step_00000001").is_dir()


def test_one_job_to_a_folder_and_no_lock_or_rank_outlives_a_kill(small, tmp_path):
    run = [*small, "trainer.steps=100000", TWO, "checkpoint.every=1"]
    process = start(*QUIET, *run, f"run_dir={tmp_path / 'run'}")
    wait_for(has_logged(tmp_path / "run", 4), process)
    ranks = rank_processes(process)
    with pytest.raises(UserError, match="another job is using"):
        train(tmp_path / "run", *small)
    process.kill()
    finish(process)  # returns once every process that shares its output is gone
    assert not psutil.wait_procs(ranks, timeout=20)[1]
    until = f"trainer.stop_at={(tmp_path / 'run/metrics.jsonl').read_text().count(chr(10)) + 2}"
    assert_same_numbers(
        train(tmp_path / "run", *run, until), train(tmp_path / "whole", *run, until), tolerance=0
    )


def run_sabotaged(code, tmp_path, *overrides):
    return command(*QUIET, *overrides, TWO, f"run_dir={tmp_path / 'run'}", script=sabotaged(tmp_path, code))


def test_a_failing_rank_ends_the_job_with_its_own_traceback(small, tmp_path):
    # The other rank is deaf to its peer's end, as it would be inside an NCCL collective.
    code = "def action(step):\n    if step == 2: time.sleep(900) if rank() == 0 else {}['the real cause']\n"
    status, output = run_sabotaged(code + AT_EACH_STEP, tmp_path, *small)
    assert status == 1
    assert "rank 1 failed" in output
    assert "KeyError: 'the real cause'" in output
    assert output.count("Traceback") == 1


def test_a_stuck_rank_is_reported_with_its_phase_and_stack(small, tmp_path):
    code = """
from hydratron.data.stream.blend import Stream
real_next, calls = Stream.__next__, []
def hang_on_the_disk(self):
    calls.append(1)
    time.sleep(900 * (rank() == 1 and len(calls) == 3))
    return real_next(self)
Stream.__next__ = hang_on_the_disk
"""
    status, output = run_sabotaged(code, tmp_path, *small, "distributed.timeout=5")
    assert status == 1
    assert "rank 1 is stuck: 5 s in the phase 'data'" in output
    assert "rank 0 is stuck: 5 s in the phase 'grad_sync" in output
    assert "hang_on_the_disk" in output


def test_killed_ranks_restart_from_the_last_checkpoint(small, tmp_path):
    code = """
def action(step):
    if (rank(), step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 4, "0"):
        os.kill(os.getpid(), 9)
"""
    saves = ["checkpoint.every=2", "checkpoint.background=false"]
    status, output = run_sabotaged(
        code + AT_EACH_STEP, tmp_path, *small, *saves, "distributed.max_restarts=1"
    )
    assert status == 0, output
    assert "rank 1 was killed by SIGKILL" in output
    assert "continuing from step_00000002" in output
    assert_same_numbers(read_metrics(tmp_path / "run"), train(tmp_path / "whole", *small, TWO), tolerance=0)


def test_a_full_disk_on_one_rank_fails_the_run_and_loses_nothing(small, tmp_path):
    code = """
from torch.distributed.checkpoint.filesystem import FileSystem
real_stream = FileSystem.create_stream
FileSystem.create_stream = lambda self, path, mode: real_stream(
    self, "/dev/full" if "step_00000004" in str(path) and rank() == 1 else path, mode
)
"""
    status, output = run_sabotaged(code, tmp_path, *small, "checkpoint.every=2", "checkpoint.keep=1")
    assert status == 1
    assert "rank 1 could not write" in output
    assert "No space left on device" in output
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step_????????")] == ["step_00000002"]
    assert_same_numbers(
        train(tmp_path / "run", *small, TWO), train(tmp_path / "whole", *small, TWO), tolerance=0
    )


POISON = """
from hydratron.optim.optimizer import Optimizer
real_norm, steps = Optimizer.squared_grad_norm, []
def squared_grad_norm(self):
    steps.append(1)
    if rank() == 1 and len(steps) == 3:
        self._norm_parts[-1][0] = float("nan")
    return real_norm(self)
Optimizer.squared_grad_norm = squared_grad_norm
"""


def test_one_ranks_nan_skips_the_update_everywhere(small, tmp_path):
    settings = [*small, "optim=muon", "distributed.zero=true", "checkpoint.every=1", "checkpoint.keep=null"]
    status, output = run_sabotaged(POISON, tmp_path, *settings)
    assert status == 0, output
    rows = read_metrics(tmp_path / "run")
    assert [row["train/skipped"] for row in rows] == [0, 0, 1, 1, 1, 1]
    assert [row["train/grad_norm"] is None for row in rows] == [False, False, True, False, False, False]
    second, third = (exported(tmp_path / f"run/checkpoints/step_0000000{step}") for step in (2, 3))
    torch.testing.assert_close(third, second, rtol=0, atol=0)


def test_several_bad_steps_in_a_row_stop_the_run(small, tmp_path, monkeypatch):
    real_run, steps = ParallelModel.run, []

    def poisoned(self, *arguments, **options):
        steps.append(1)
        sums = real_run(self, *arguments, **options)
        return sums | {"loss": sums["loss"] * (float("inf") if len(steps) in (3, 4) else 1)}

    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite 2 times in a row"):
        patch.setattr(ParallelModel, "run", poisoned)
        train(tmp_path / "run", *small, "trainer.max_nonfinite=2", "checkpoint.every=2", "checkpoint.keep=1")
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step_*")] == ["step_00000002"]
    assert_same_numbers(train(tmp_path / "run", *small), train(tmp_path / "whole", *small), tolerance=0)


def test_a_bad_shard_stops_all_ranks_by_name(small, tmp_path):
    with pytest.raises(UserError, match=r"\d\d\.pkl.*row"):
        train(tmp_path, *small, TWO, "model.vocab_size=100")
