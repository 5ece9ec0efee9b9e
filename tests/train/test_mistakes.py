"""The usual mistakes of a first day."""

import json
import re
import resource

import numpy as np
import pytest

from hydratron.checkpoint.export import export
from hydratron.data import demo
from hydratron.errors import UserError
from hydratron.run.folder import find_checkpoint
from tests.support import QUIET, SMALL_MODEL, assert_same_numbers, command, hydratron, read_metrics, train

TEXT = "the value of self is returned by the import of a module. " * 60
ON_TEXT = [*SMALL_MODEL[1:], "data=text", "data.seq_len=16", "trainer.steps=3"]


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    return [*ON_TEXT, f"data.path={tmp_path / 'book.txt'}"]


def test_a_run_among_its_own_data_goes_on_and_a_refusal_recalls_its_overrides(book, tmp_path):
    run = [*QUIET, *ON_TEXT, "data.path=.", "run_dir=~/runs/lr=1"]
    place = {"cwd": tmp_path, "env": {"HOME": str(tmp_path)}}
    assert command(*run, "trainer.stop_at=1", **place)[0] == 0

    status, output = command(*QUIET, *SMALL_MODEL[1:], run[-1], **place)
    assert status == 1 and "data.kind: text -> demo" in output, output
    assert "data=text data.seq_len=16" in output.split("last started with:")[1]

    status, output = command(*run, **place)
    assert status == 0, output
    assert_same_numbers(read_metrics(tmp_path / "runs/lr=1"), train(tmp_path / "whole", *book))


def test_the_demo_tokenizer_is_kept_when_another_python_would_train_another(book, tmp_path, monkeypatch):
    expected = train(tmp_path / "whole", *book)
    train(tmp_path / "run", *book, "trainer.stop_at=1")
    monkeypatch.setattr(demo, "_MODULES", "argparse inspect")
    elsewhere = [*book, f"data.cache_dir={tmp_path / 'cache'}"]
    assert_same_numbers(train(tmp_path / "run", *elsewhere), expected, tolerance=0)
    (row,) = train(tmp_path / "next", *elsewhere, f"checkpoint.init_from={tmp_path}/run", "trainer.steps=0")
    assert row["val/loss"] == pytest.approx(expected[-1]["val/loss"], rel=1e-6)


def test_weights_with_a_foreign_tokenizer_get_a_warning(book, tmp_path, capsys):
    train(tmp_path / "first", *book)
    files = find_checkpoint(tmp_path / "first") / "hf"
    rules = json.loads((files / "tokenizer.json").read_bytes())
    rules["model"]["vocab"] = {token: -id % 2048 for token, id in rules["model"]["vocab"].items()}
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/tokenizer.json").write_text(json.dumps(rules))
    (tmp_path / "foreign/tokenizer_config.json").write_bytes((files / "tokenizer_config.json").read_bytes())
    for name, tokenizer in ("same", files), ("other", tmp_path / "foreign"):
        train(tmp_path / name, *book, f"checkpoint.init_from={tmp_path}/first", f"data.tokenizer={tokenizer}")
        assert ("another tokenizer's ids" in capsys.readouterr().out) == (name == "other")


def test_a_named_tokenizer_replaces_one_that_cannot_be_loaded(book, tmp_path):
    train(tmp_path / "first", *book)
    export(tmp_path / "first", model := tmp_path / "model")
    (model / "tokenizer.json").write_text("cut off")
    run = [each for each in book if not each.startswith("model.")]
    assert len(train(tmp_path / "run", "model=hf", f"model.path={model}", *run, "data.tokenizer=demo")) == 3


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["trainer.epochs=0.2"], "too few to learn much"),
        (["trainer.steps=2", "optim.warmup=100"], "never reaches optim.lr"),
    ],
)
def test_a_run_that_can_hardly_learn_says_so(settings, warning, corpus, tmp_path, capsys):
    train(tmp_path, *corpus.overrides, *SMALL_MODEL, *settings)
    assert warning in capsys.readouterr().out


def test_a_finished_run_does_not_pass_for_one_with_other_settings_or_data(book, tmp_path):
    (tmp_path / "val.txt").write_text(TEXT[:300])
    run = [tmp_path / "run", *book, f"data.val_path={tmp_path}/val.txt"]
    rows = train(*run)
    assert train(*run, "trainer.log_every=2", "trainer.precision=auto", "data.workers=1") == rows
    for change in "optim.lr=0.5", "trainer.steps=2", "trainer.eval_tokens=16":
        with pytest.raises(UserError, match=f"had other settings:\n  {change.split('=')[0]}: "):
            train(*run, change)
    for name, cause in ("val.txt", "validation files are different"), ("book.txt", r"content of book\.txt"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("self", "this"))
        with pytest.raises(UserError, match=cause):
            train(*run)


@pytest.mark.parametrize(
    "arguments",
    [
        "train run_dir=s3://bucket/run",
        "train -m seed=1,2 run_dir=gs://bucket/run",
        "train hydra.run.dir=s3://bucket/run",
        "train checkpoint.init_from=s3://bucket/run run_dir=.",
        "export run s3://bucket/run",
    ],
)
def test_a_url_never_becomes_a_local_folder(arguments, tmp_path):
    (folder := tmp_path / "here").mkdir()
    (tmp_path / "here/.keep").touch()
    status, output = hydratron(*arguments.split(), cwd=folder)
    assert status == 1 and re.fullmatch(r"error: .* must be a path on this machine.*bucket/run\n", output), (
        output
    )
    assert [path.name for path in folder.iterdir()] == [".keep"]


def test_few_file_descriptors_are_raised_or_named(tmp_path):
    for number in range(120):
        np.save(tmp_path / f"{number}.npy", np.ones(40_000, np.uint16))
    run = [
        *QUIET,
        *SMALL_MODEL,
        "data=tokens",
        f"data.path={tmp_path}/*.npy",
        "data.seq_len=16",
        "data.window=120",
    ]
    run += ["trainer.steps=1", "data.val_fraction=0", f"run_dir={tmp_path}/run"]

    def limited(hard):
        return command(*run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard)))

    status, output = limited(100)
    assert status == 1 and "`ulimit -n`" in output and "Traceback" not in output, output
    assert limited(1000)[0] == 0


def test_a_run_or_a_sweep_in_the_wrong_place_is_recognised(small, corpus, tmp_path):
    train(tmp_path / "job", *small)
    with pytest.raises(UserError, match=rf"as a sweep does; name one of them:\n  {tmp_path}/job$"):
        find_checkpoint(tmp_path)
    with pytest.raises(UserError, match=r"is a run\. Name what `hydratron export` makes"):
        train(tmp_path / "next", "model=hf", f"model.path={tmp_path}/job", *corpus.overrides)


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("a.md", "", r"files such as .*a\.md, but none that data=text reads .* rename it to \.txt"),
        ("a.csv", "a.csv", r"a\.csv is not a file that data=text reads .* Convert it"),
        ("a.npy", "a.npy", r"Choose data=tokens\."),
        ("a.txt", "b.txt", r"b\.txt does not exist"),
        ("a.txt", "a.txt", "too few training tokens"),
    ],
)
def test_unusable_data_is_refused_before_the_run_begins(name, path, message, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text("a few words")
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", *ON_TEXT, f"data.path={tmp_path / 'data' / path}")
    assert not list(tmp_path.glob("run/*"))
