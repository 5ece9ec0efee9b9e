"""An interrupted run against one that was not."""

import errno
import json
import shutil

import pytest
import torch

from hydratron.errors import UserError
from tests.support import assert_same_numbers, exported, layout, read_metrics, snapshot, train


def checkpoints(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").glob("step_*"))


@pytest.fixture(scope="module")
def uninterrupted(small, tmp_path_factory):
    runs = {}

    def run(*overrides):
        if overrides not in runs:
            runs[overrides] = (
                train(folder := tmp_path_factory.mktemp("whole"), *small, *overrides),
                exported(folder),
            )
        return runs[overrides]

    return run


@pytest.mark.parametrize(
    "settings",
    [
        "trainer.log_every=2",
        "trainer.precision=bf16 optim.kind=muon checkpoint.background=false",
        "nproc=2 zero=true overlap=true trainer.precision=bf16",
    ],
)
def test_the_same_layout_continues_bit_for_bit(settings, small, uninterrupted, tmp_path):
    for stop in 1, 4, "null":  # step 4 begins the second epoch
        rows = train(tmp_path, *small, *layout(settings), f"trainer.stop_at={stop}")
    expected, weights = uninterrupted(*layout(settings))
    assert_same_numbers(rows, expected, tolerance=0)
    torch.testing.assert_close(exported(tmp_path), weights, rtol=0, atol=0)


@pytest.fixture(scope="module", params=["adamw", "muon"])
def saved_with_zero(request, small, tmp_path_factory):
    folder, optim = tmp_path_factory.mktemp("zero"), f"optim={request.param}"
    train(folder, *small, optim, "trainer.stop_at=2", *layout("nproc=2 zero=true"))
    return folder, optim


@pytest.mark.parametrize("ranks", ["nproc=2 tp=2", "nproc=2 pp=2", "trainer.micro_batch=2"])
def test_another_layout_continues(ranks, saved_with_zero, small, uninterrupted, tmp_path):
    folder, optim = saved_with_zero
    run_dir = shutil.copytree(folder, tmp_path / "moved")
    train(run_dir, *small, optim, *layout(ranks), "trainer.stop_at=4")
    back_to_zero = layout("nproc=2 zero=true" if "tp" in ranks else "nproc=1")
    assert_same_numbers(train(run_dir, *small, optim, *back_to_zero), uninterrupted(optim)[0])


def test_experts_continue_on_another_layout(small, uninterrupted, tmp_path):
    train(tmp_path, *small, "model=moe", "trainer.stop_at=3", *layout("nproc=4 ep=2 zero=true"))
    assert_same_numbers(train(tmp_path, *small, "model=moe"), uninterrupted("model=moe")[0])


@pytest.mark.parametrize(("first", "then"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_a_change_of_precision_keeps_the_fp32_weights(first, then, small, tmp_path):
    train(tmp_path, *small, "trainer.stop_at=3", f"trainer.precision={first}")
    before = exported(tmp_path)
    train(tmp_path, *small, "optim.lr=0", f"trainer.precision={then}")
    torch.testing.assert_close(exported(tmp_path), before, rtol=0, atol=0)


def test_a_finished_run_says_so_and_is_left_alone(small, tmp_path, capsys):
    train(tmp_path, *small)
    before = snapshot(tmp_path)
    train(tmp_path, *small)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(tmp_path) == before


def test_a_new_rate_and_length_are_applied_and_logged(small, tmp_path):
    train(tmp_path, *small)
    rows = train(tmp_path, *small, "trainer.steps=8", "optim.lr=0.5", "optim.final_lr_ratio=1")
    assert [(row["step"], row["train/lr"]) for row in rows[6:]] == [(7, 0.5), (8, 0.5)]
    log = (tmp_path / "train.log").read_text()
    assert "changed trainer.steps: 6 -> 8" in log
    assert " -> 0.5" in log.split("changed optim.lr:")[1]


def test_epochs_count_rows_whatever_the_batch(small, corpus, tmp_path):
    epochs = [*(each for each in small if not each.startswith("trainer.steps")), "trainer.epochs=2"]
    train(tmp_path, *epochs, "trainer.stop_at=2")
    rows = train(tmp_path, *epochs, "trainer.global_batch=4")
    assert (rows[-1]["step"], rows[-1]["train/tokens"]) == (10, 2 * len(corpus.train) * 24)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.config.hidden_size=64", "hidden: 32 -> 64"),
        ("+model.config.rms_norm_eps=0.1", "norm.eps: 1e-06 -> 0.1"),
        ("optim=muon", "optim.kind: adamw -> muon"),
        ("seed=1", "seed: 0 -> 1"),
        ("data.shuffle=false", "data.shuffle was True"),
        ("checkpoint.init_from=elsewhere", "checkpoint.init_from: None -> elsewhere"),
    ],
)
def test_a_refusal_shows_the_difference_and_changes_nothing(change, message, small, tmp_path):
    train(tmp_path, *small, "trainer.stop_at=2")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        train(tmp_path, *small, change)
    assert snapshot(tmp_path) == before


def test_a_run_outlives_the_model_that_it_was_imported_from(hf_folder, corpus, tmp_path):
    source = shutil.copytree(hf_folder("qwen3"), tmp_path / "model")
    run = ["model=hf", f"model.path={source}", *corpus.overrides, "trainer.steps=3"]
    expected = train(tmp_path / "whole", *run)
    train(tmp_path / "run", *run, "trainer.stop_at=1")
    with pytest.raises(UserError, match=r"cannot change.*\n  model\.path"):
        train(tmp_path / "run", *run, f"model.path={hf_folder('qwen3')}")
    shutil.rmtree(source)
    assert_same_numbers(train(tmp_path / "run", *run), expected, tolerance=0)


def test_init_from_takes_the_weights_alone(small, tmp_path):
    first = train(tmp_path / "first", *small)
    source = f"checkpoint.init_from={tmp_path / 'first'}"
    rows = train(tmp_path / "second", *small, source, "optim.lr=0", *layout("nproc=2 tp=2"))
    assert rows[-1]["val/loss"] == pytest.approx(first[-1]["val/loss"], rel=1e-6)
    assert [row["data/batch_hash"] for row in rows] == [row["data/batch_hash"] for row in first]
    with pytest.raises(UserError, match="layers: 2 -> 3"):
        train(tmp_path / "third", *small, source, "model.config.num_hidden_layers=3")


def test_training_goes_on_from_an_evaluation(small, uninterrupted, tmp_path):
    assert [row["step"] for row in train(tmp_path, *small, "trainer.steps=0")] == [0]
    assert_same_numbers(train(tmp_path, *small)[1:], uninterrupted()[0], tolerance=0)


def test_retention_deletes_only_this_runs_checkpoints(small, tmp_path):
    train(tmp_path / "other", *small, "trainer.stop_at=1")
    train(run_dir := tmp_path / "run", *small, "trainer.stop_at=2")
    shutil.copytree(tmp_path / "other/checkpoints/step_00000001", run_dir / "checkpoints/step_00000001")
    shutil.copytree(run_dir / "checkpoints/step_00000002", run_dir / "checkpoints/step_00000002_best")
    train(run_dir, *small, "checkpoint.every=1", "checkpoint.keep=2")
    assert checkpoints(run_dir) == ["step_00000001", "step_00000002_best", "step_00000005", "step_00000006"]


def steps_kept(run_dir):
    return [int(name[5:]) for name in checkpoints(run_dir)]


def test_a_finished_model_outlives_a_longer_run(small, tmp_path):
    for steps in 2, 7:
        train(tmp_path, *small, f"trainer.steps={steps}", "checkpoint.every=1", "checkpoint.keep=2")
    assert steps_kept(tmp_path) == [2, 6, 7]


def test_checkpoints_go_only_by_the_setting_that_they_were_saved_under_or_a_typed_one(small, tmp_path):
    run = [tmp_path, *small, "trainer.steps=12", "checkpoint.every=1"]
    train(*run, "checkpoint.keep=null", "trainer.stop_at=4")
    train(*run, "trainer.stop_at=10")
    assert steps_kept(tmp_path) == [1, 2, 3, 4, 8, 9, 10]
    train(*run, "checkpoint.keep=2")
    assert steps_kept(tmp_path) == [11, 12]


def test_auto_keeps_the_precision_that_it_chose_first(small, uninterrupted, tmp_path, monkeypatch):
    for has_bf16, stop in (True, 3), (False, "null"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has=has_bf16: {"avx512_bf16": has})
        rows = train(tmp_path, *small, "trainer.precision=auto", f"trainer.stop_at={stop}")
    assert_same_numbers(rows, uninterrupted("trainer.precision=bf16")[0], tolerance=0)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_byte),
        ("__0_0.distcp", lambda path: path.unlink()),
        (".metadata", lambda path: path.write_bytes(b"")),
        ("hydratron.json", flip_a_byte),
        ("checksums.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(name, harm, small, uninterrupted, tmp_path):
    train(tmp_path, *small, "checkpoint.every=2", "trainer.stop_at=4")
    harm(tmp_path / "checkpoints/step_00000004" / name)
    assert_same_numbers(train(tmp_path, *small), uninterrupted()[0], tolerance=0)
    assert f"step_00000004 is damaged: {name}" in (tmp_path / "train.log").read_text()
    assert checkpoints(tmp_path) == ["step_00000002", "step_00000004.damaged", "step_00000006"]


@pytest.mark.parametrize("harm", [lambda folder: flip_a_byte(folder / "__0_0.distcp"), shutil.rmtree])
def test_without_a_usable_checkpoint_it_never_starts_over(harm, small, tmp_path):
    train(tmp_path, *small, "trainer.stop_at=2")
    harm(tmp_path / "checkpoints/step_00000002")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"no checkpoint in .* can be used"):
        train(tmp_path, *small)
    assert snapshot(tmp_path) == before


def test_a_deleted_checkpoints_folder_does_not_cost_the_metrics(small, tmp_path):
    rows = train(tmp_path, *small)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="they are gone"):
        train(tmp_path, *small)
    assert read_metrics(tmp_path) == rows


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "train.log", "run.json", ".hydra/config.yaml", "checkpoints/step_1.partial/a"]
)
def test_another_trainers_folder_is_left_alone(name, small, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 1}\n')
    with pytest.raises(UserError, match="name another run_dir"):
        train(tmp_path, *small)
    assert snapshot(tmp_path) == {tmp_path / name: b'{"step": 1}\n'}


def test_a_file_system_without_locks_is_named(small, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UserError, match=r"cannot be locked.*supports flock"):
        train(tmp_path, *small)


def test_a_run_goes_on_without_its_record(small, uninterrupted, tmp_path):
    train(tmp_path, *small, "trainer.stop_at=2")
    (tmp_path / "run.json").unlink()
    assert_same_numbers(train(tmp_path, *small), uninterrupted()[0], tolerance=0)


def test_a_newer_format_is_refused(small, tmp_path):
    train(tmp_path, *small, "trainer.stop_at=2")
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        train(tmp_path, *small)
