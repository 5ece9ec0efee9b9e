"""Callbacks, and what holds for all of the user's code: where it is found, its errors, edits and secrets."""

import shutil
import sys
from pathlib import Path

import pytest

from hydratron import api
from hydratron.config.code import source_digest
from hydratron.config.redaction import redact
from hydratron.errors import UserError
from hydratron.report.page import render
from hydratron.report.runs import read_runs
from tests.plugins.oracle import EXAMPLES, IDEAS, in_two_starts
from tests.support import (
    QUIET,
    assert_same_numbers,
    command,
    layout,
    reference_loss,
    snapshot,
    train,
    wandb_records,
)

AVERAGE = "callbacks.average._target_=ideas.Average"


def own_metric(rows):
    return {row["step"]: row["mine/norm"] for row in rows if "mine/norm" in row}


def test_a_callback_changes_weights_and_resumes_on_another_layout(small, corpus, tmp_path):
    run = [*small, IDEAS, AVERAGE, "trainer.log_every=100", "optim.eps=1e-3"]
    whole = train(tmp_path / "whole", *run)
    assert list(own_metric(whole)) == [1, 3, 5]
    saved = reference_loss(api.load_model(tmp_path / "whole"), corpus.validation).item()
    assert whole[-1]["val/loss"] == pytest.approx(saved, rel=1e-6)
    assert whole[-1]["val/loss"] != train(tmp_path / "without", *small, "optim.eps=1e-3")[-1]["val/loss"]
    assert_same_numbers(in_two_starts(tmp_path / "exact", run, "", ""), whole, tolerance=0)
    rows = in_two_starts(tmp_path / "moved", run, "nproc=2 pp=2", "nproc=4 tp=2 zero=true overlap=true")
    assert_same_numbers(rows, whole)
    assert own_metric(rows) == pytest.approx(own_metric(whole), rel=1e-5)
    assert [path.read_text() for path in (tmp_path / "moved").glob("ended-*")] == ["True"] * 4


def test_a_state_that_differs_by_rank_needs_its_layout(small, tmp_path):
    run = [*small, IDEAS, AVERAGE, "callbacks.average.each_rank=true"]
    with pytest.raises(UserError, match=r"only on the layout that it had \(dp 2\)"):
        in_two_starts(tmp_path, run, "nproc=2", "nproc=1")
    assert len(train(tmp_path, *run, *layout("nproc=2"))) == 6


def test_a_callback_ends_a_run_for_good(small, tmp_path):
    stop = (
        EXAMPLES,
        "callbacks.stop={_target_: early_stopping.EarlyStopping, margin: 9}",
        "trainer.eval_every=1",
    )
    assert [row["step"] for row in in_two_starts(tmp_path, [*small, *stop], "", "")] == [1, 2, 3]
    assert len(train(tmp_path, *small, *stop)) == 3
    assert len(train(tmp_path, *small)) == 6


def test_from_the_users_folder_in_a_sweep_metrics_reach_wandb_and_the_report_and_secrets_nothing(
    small, tmp_path
):
    shutil.copy(Path(__file__).with_name("ideas.py"), tmp_path)
    run = [
        *QUIET,
        *small,
        AVERAGE,
        "callbacks.average.api_key=hunter2",
        "wandb.mode=offline",
        "run_dir=sweep",
    ]
    script = Path(sys.executable).with_name(
        "hydratron"
    )  # which, unlike python -m, leaves this folder off the path
    status, output = command(
        "train", "-m", *run, "distributed.nproc=2", "seed=0,1", script=script, cwd=tmp_path
    )
    assert status == 0 and "hunter2" not in output, output
    assert not [path for path, content in snapshot(tmp_path).items() if b"hunter2" in content + bytes(path)]
    jobs = sorted(tmp_path.glob("sweep/*seed*"))
    assert len(jobs) == 2 and len(list(tmp_path.glob("sweep/*/started-*"))) == 4
    last = api.load_metrics(jobs[0])[-1]
    assert last["time/other"] >= last["time/other/callbacks"] == last["time/other/callbacks/average"] > 0
    assert "mine/norm" in str(wandb_records(jobs[0]))
    runs = read_runs(jobs)
    assert [len(run.history.curves["step", "mine/norm"]) for run in runs] == [3, 3]
    assert "Your metrics" in render(runs)


@pytest.mark.parametrize(
    ("overrides", "place"),
    [
        ("callbacks.a._target_=ideas.Failing distributed.nproc=2", 'ideas.py", line'),
        ("objective._target_=ideas.failing_loss", 'ideas.py", line'),
        ("callbacks.a._target_=broken.Thing", 'broken.py", line 2'),
    ],
)
def test_an_error_shows_the_users_own_traceback(overrides, place, small, tmp_path):
    shutil.copy(Path(__file__).with_name("ideas.py"), tmp_path)
    (tmp_path / "broken.py").write_text("x = 1\nraise ImportError('my own words')\n")
    status, output = command(*QUIET, *small, *overrides.split(), "run_dir=run", cwd=tmp_path)
    assert status == 1 and place in output and output.rstrip().endswith("my own words"), output


def test_a_hook_of_another_trainer_is_refused(small, tmp_path):
    with pytest.raises(UserError, match="on_step_end, which is no hook"):
        train(tmp_path, *small, IDEAS, "callbacks.a._target_=ideas.Misnamed")


def test_a_finished_run_does_not_pass_for_one_of_edited_code(small, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_rate.py").write_text("from my_helper import HALF\ndef rate(step, steps): return HALF\n")
    (helper := tmp_path / "my_helper.py").write_text("HALF = 0.5\n")
    run = [*small, f"code.dir={tmp_path}", "optim.schedule._target_=my_rate.rate", "optim.lr=0.01"]
    assert {row["train/lr"] for row in train(tmp_path / "run", *run)} == {0.005}
    before = source_digest("my_rate.rate")
    helper.write_bytes(b"\xef\xbb\xbf# A comment changes nothing.\r\nHALF=.5\r\n")
    assert source_digest("my_rate.rate") == before
    helper.write_text("HALF = 0.25\n")
    with pytest.raises(UserError, match=r"other settings:\n  .*my_rate\.rate was edited"):
        train(tmp_path / "run", *run)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("callbacks.a.token=s3cret seed=1", "seed=1"),
        ("callbacks.a.SLACK_WEBHOOK='s3cret and s3cret' seed=1", "seed=1"),
        ("callbacks.a={_target_: a.B, password: s3cret, every: 5}", "every: 5"),
        ("a:\n  hf_token: s3cret\n  eos_token: end\n  token: 17\n", "eos_token: end\n  token: 17"),
    ],
)
def test_arguments_that_are_named_like_secrets_are_hidden(text, kept):
    assert "s3cret" not in redact(text) and kept in redact(text)
