"""Whatever stops a run is found early or saved first, and is named for what it is."""

import json
import os
import re
import resource
import shutil
import time
from types import SimpleNamespace

import pytest
import torch

from hydratron.checkpoint.state import TrainState
from hydratron.engine.devices import choose_precision
from hydratron.engine.env import set_variables
from hydratron.errors import UserError
from hydratron.optim.optimizer import Optimizer
from hydratron.run import lock as run_lock
from tests.support import (
    QUIET,
    SMALL_MODEL,
    assert_same_numbers,
    command,
    finish,
    read_metrics,
    sabotaged,
    start,
    train,
    wait_for,
)


def steps_kept(run_dir):
    return sorted(int(path.name[5:]) for path in run_dir.glob("checkpoints/step_????????"))


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_bad_record_in_a_late_shard_saves_and_the_repair_goes_on(nproc, tmp_path):
    (tmp_path / "text").mkdir()
    for name in *"abcdef", "validation":
        lines = [json.dumps({"text": f"the value of {name} is {number}"}) + "\n" for number in range(40)]
        (tmp_path / f"text/{name}.jsonl").write_text("".join(lines))
    (bad := tmp_path / "text/e.jsonl").write_text((repaired := bad.read_text()) + '{"text": "cut')
    run = [*SMALL_MODEL[1:], "data=text", f"data.path={tmp_path}/text", "data.seq_len=8", "data.window=1"]
    run += ["data.shuffle=false", "trainer.steps=30", f"distributed.nproc={nproc}"]
    for _ in range(2):
        with pytest.raises(UserError, match=r"e\.jsonl, line 41.*\nStep \d+ is saved"):
            train(tmp_path / "run", *run)
        assert steps_kept(tmp_path / "run") == [len(read_metrics(tmp_path / "run"))] > [9]
    bad.write_text(repaired)
    assert_same_numbers(train(tmp_path / "run", *run), train(tmp_path / "whole", *run), tolerance=0)


def test_any_error_in_one_ranks_data_saves_on_all(small, tmp_path):
    code = """
from hydratron.data.stream import blend as stream
real, calls = stream.make_batch, []
def make_batch(*arguments):
    calls.append(1)
    return real(*arguments) if (rank(), len(calls)) != (1, 4) else {}["the real cause"]
stream.make_batch = make_batch
"""
    run = [*small, "distributed.nproc=2"]
    status, output = command(*QUIET, *run, f"run_dir={tmp_path}/run", script=sabotaged(tmp_path, code))
    assert status == 1 and "KeyError: 'the real cause'\nStep 3 is saved" in output, output
    assert_same_numbers(train(tmp_path / "run", *run), train(tmp_path / "whole", *run), tolerance=0)


def test_checkpoints_that_do_not_fit_are_refused_before_the_first_step(small, tmp_path, monkeypatch):
    train(tmp_path / "measured", *small)
    size = sum(path.stat().st_size for path in tmp_path.glob("measured/checkpoints/*/**/*") if path.is_file())
    for share, settings, count in (0.9, [], 1), (2.5, ["checkpoint.every=1"], 4):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _, n=share: SimpleNamespace(total=1e12, free=n * size)
        )
        with pytest.raises(UserError, match=f"needs room for {count} checkpoint"):
            train(tmp_path / "run", *small, *settings)
        assert not list(tmp_path.glob("run/*"))
    assert len(train(tmp_path / "run", *small, "checkpoint.every=1", "checkpoint.keep=1")) == 6


def test_checkpoints_that_cannot_be_written_are_refused_before_the_first_step(small, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    status, output = command(*QUIET, *small, f"run_dir={tmp_path}", preexec_fn=limit)
    assert status == 1 and re.search("File too large.*`ulimit -f`", output) and "intact" not in output, output
    tmp_path.mkdir(exist_ok=True)
    (tmp_path / "checkpoints").touch()
    with pytest.raises(UserError, match="what is in the way"):
        train(tmp_path, *small)
    assert not read_metrics(tmp_path)


def test_a_fault_in_saving_is_not_blamed_on_the_disk(small, tmp_path, monkeypatch):
    chunks = TrainState.tensors

    def overlapping(self, with_optimizer):
        first, *rest = chunks(self, with_optimizer)
        return [first, first._replace(offsets=(1, 0), data=first.data[1:]), *rest]

    monkeypatch.setattr(TrainState, "tensors", overlapping)
    with pytest.raises(RuntimeError, match="could not save"):
        train(tmp_path, *small)


@pytest.fixture
def ruined_at(monkeypatch):
    """From the update of the given step on, the weights are not finite."""

    def ruin(step):
        real, steps = Optimizer.step, []

        def update(self, *arguments):
            real(self, *arguments)
            steps.append(1)
            for segments in self.rules[0]._groups.values() if len(steps) == step else ():
                segments[0].weights.fill_(torch.inf)

        monkeypatch.setattr(Optimizer, "step", update)

    return ruin


@pytest.mark.parametrize("keep", [1, 2])
def test_ruined_weights_never_take_the_place_of_good_ones(keep, small, ruined_at, tmp_path, capsys):
    ruined_at(4)
    with pytest.raises(UserError, match=r"not finite 5 times in a row.*step_00000003"):
        train(tmp_path, *small, "trainer.steps=20", "checkpoint.every=1", f"checkpoint.keep={keep}")
    assert [step for step in steps_kept(tmp_path) if step < 4] == [2, 3][-keep:]
    assert len(steps_kept(tmp_path)) <= 2 * keep + 1
    assert "skipped 1 update(s) in step 5: the loss or gradient was not finite" in capsys.readouterr().out


def test_a_run_that_ends_without_a_finite_loss_fails_each_time(small, ruined_at, tmp_path):
    ruined_at(6)
    for _ in range(2):
        with pytest.raises(UserError, match="the validation loss is not finite"):
            train(tmp_path, *small, "checkpoint.every=5", "checkpoint.keep=1")
    assert steps_kept(tmp_path) == [5, 6]


def test_one_job_to_a_folder_where_flock_holds_only_within_a_machine(small, tmp_path, monkeypatch):
    code = "import socket\nsocket.gethostname = lambda: 'another-node'"
    run = [*small, "trainer.steps=100000"]
    process = start(*QUIET, *run, f"run_dir={tmp_path}/run", script=sabotaged(tmp_path, code))
    wait_for((tmp_path / "run/metrics.jsonl").exists, process)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with pytest.raises(UserError, match="another job is using"):
        train(tmp_path / "run", *run)

    (tmp_path / "run/.lease").unlink()  # as a job does that takes the folder over
    status, output = finish(process)
    assert status == 1 and "another job took over" in output, output


def test_the_lease_of_a_job_that_died_on_another_machine_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "LEASE_SECONDS", 1.5)
    with run_lock.lease(tmp_path):
        marker = (tmp_path / ".lease").read_text()
    (tmp_path / ".lease").write_text(marker.replace(os.uname().nodename, "another-node"))
    started = time.monotonic()
    with run_lock.lease(tmp_path):
        assert time.monotonic() - started >= 1.5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("nproc", ["null", "1"])
def test_gpus_without_a_working_driver_are_refused(nproc, small, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match=r"8 GPU\(s\), but torch .* cannot start CUDA"):
        train(tmp_path, *small, f"distributed.nproc={nproc}")


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_settings_are_kept(name, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: "backend:native"})
    set_variables()
    assert {key: value for key, value in os.environ.items() if "ALLOC" in key} == {name: "backend:native"}


@pytest.mark.parametrize(
    ("feature", "chosen"), [("avx512_bf16", "bf16"), ("amx_bf16", "bf16"), ("avx512_f", "fp32")]
)
def test_auto_takes_bf16_where_the_cpu_multiplies_it(feature, chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert choose_precision("auto", torch.device("cpu")) == chosen


def test_the_same_weights_score_alike_at_any_batch_size(tmp_path):
    run = [*SMALL_MODEL[1:], "trainer.steps=0", "trainer.eval_tokens=5120"]
    (few,), (many,) = (train(tmp_path / str(rows), *run, f"trainer.global_batch={rows}") for rows in (1, 32))
    assert few["val/tokens"] == many["val/tokens"] == pytest.approx(40 * 127, abs=127)
    assert few["val/loss"] == pytest.approx(many["val/loss"], rel=1e-6)
