"""What is kept from training, and which of it is evaluated. Every token differs, so a leak shows."""

import json
import logging
import os
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hydratron.data.hold_out import Plan
from hydratron.data.shard import Shard
from hydratron.errors import UserError
from tests.data.corpora import flat, take, unpadded


def write(folder, *names, size=400):
    """The tokens of the n-th file begin at 1000 * n."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, 1000 * number + np.arange(size))


def epoch(corpus):
    return flat(take(corpus.stream(corpus.epoch_rows()), 1))


def files_in(tokens):
    return "".join(map(str, sorted({token // 1000 for token in tokens})))


def held(corpus, batch=1, **limits):
    return flat(unpadded(corpus.validation(batch, **limits)))


@pytest.mark.parametrize(
    ("names", "trained", "validated"),
    [
        ("train-00000-of-00001 validation-00000-of-00001 test-00000-of-00001", "0", "1"),
        (
            "data/train_sft-00000-of-00002 data/train_sft-00001-of-00002 data/test_sft-00000-of-00001",
            "01",
            None,
        ),
        ("train/a train/test-pilot dev/a Test/a", "01", "2"),
        ("en/wiki.train en/wiki.valid de/wiki.train de/wiki.test", "02", "1"),
        ("a b val", "01", "2"),
        ("eval_set/train eval_set/val", "0", "1"),
        ("the-test-pilot dev-notes contest", "012", None),
        ("train_val_1 train_val_2", "01", None),
        ("test-00000-of-00002 test-00001-of-00002", "01", None),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.npy"])
def test_splits_that_are_named_as_on_the_hub(names, trained, validated, pattern, tmp_path, open_corpus):
    write(folder := tmp_path / "test", *(f"{name}.npy" for name in names.split()))
    corpus = open_corpus("tokens", folder / pattern, seq_len=4)
    assert files_in(epoch(corpus)) == trained
    assert files_in(held(corpus)) == validated if validated else set(files_in(held(corpus))) <= set(trained)
    assert not set(held(corpus)) & set(epoch(corpus))


def test_no_choice_of_validation_brings_a_split_into_training(tmp_path, open_corpus, caplog):
    caplog.set_level(logging.INFO, "hydratron")
    write(tmp_path, "set/train.npy", "set/validation.npy", "set/test.npy", "other.npy")
    choices = [("val_fraction", 0, ""), ("val_fraction", 0.1, "0"), ("val_path", tmp_path / "other.npy", "3")]
    for option, value, validated in [*choices, ("val_path", tmp_path / "set", "1")]:
        corpus = open_corpus("tokens", tmp_path / "set", seq_len=4, **{option: value})
        assert (files_in(epoch(corpus)), files_in(held(corpus))) == ("0", validated)
    assert f"The test split is not trained on: {tmp_path}/set/test.npy" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"), [("val test", "none to train on"), ("train train_test", "splits test and train")]
)
def test_splits_that_are_unclear_are_refused(names, message, tmp_path, open_corpus):
    write(tmp_path, *(f"{name}.npy" for name in names.split()))
    with pytest.raises(UserError, match=message):
        open_corpus("tokens", tmp_path)


@pytest.mark.parametrize("pattern", ["", "**/*.npy", "**"])
def test_links_neither_leak_nor_repeat_nor_loop(pattern, tmp_path, open_corpus):
    write(tmp_path, "real/sub/a.npy", "real/b.npy", "outside/c.npy", "beside.npy")
    real = tmp_path / "real"
    links = {
        "again": "sub",
        "a.npy": "sub/a.npy",
        "more": "../outside",
        "sub/up": "..",
        "top": "..",
        "self": "self",
    }
    for name, target in links.items():
        (real / name).symlink_to(target)
    (tmp_path / "outside/back").symlink_to(real)
    os.link(real / "b.npy", real / "sub/hard.npy")
    (tmp_path / "link").symlink_to(real)
    corpus = open_corpus("tokens", tmp_path / "link" / pattern, val_path=real / "b.npy", seq_len=4)
    assert sorted(epoch(corpus)) == [*range(400), *range(2000, 2400)]


@pytest.mark.parametrize("listed", ["b.parquet", "b.pkl", "link.pkl"])
@pytest.mark.parametrize("named", ["b.parquet", "b.pkl"])
def test_a_falcon_shard_is_the_same_shard_raw_or_packed(listed, named, tmp_path, open_corpus):
    for number, name in enumerate("ab"):
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps([[1000 * number + 1] * 4]))
        pq.write_table(pa.table({"content": ["raw"]}), tmp_path / f"{name}.parquet")
    (tmp_path / "link.pkl").symlink_to("b.pkl")
    (tmp_path / "meta.json").write_text(json.dumps([listed, "a.parquet"]))
    corpus = open_corpus("falcon", tmp_path / "meta.json", val_path=tmp_path / named)
    assert (files_in(epoch(corpus)), files_in(held(corpus))) == ("0", "1")


def test_one_source_does_not_train_on_the_validation_files_of_another(tmp_path, open_corpus):
    write(tmp_path, "all/a.npy", "all/b.npy", "c.npy")
    sources = {
        "all": {"kind": "tokens", "path": f"{tmp_path}/all", "val_fraction": 0},
        "other": {"kind": "tokens", "path": f"{tmp_path}/c.npy", "val_path": f"{tmp_path}/all/b.npy"},
    }
    assert files_in(epoch(open_corpus("blend", sources=sources, seq_len=4))) == "02"


@pytest.mark.parametrize("draw", range(12))
def test_a_drawn_corpus_is_parted_evenly_and_without_loss(draw, tmp_path, open_corpus):
    rng = random.Random(draw)
    count, fraction, width = rng.choice([1, 3, 45]), rng.choice([0.05, 0.2, 0.5]), rng.choice([None, 4])
    sizes = [4 * rng.choice([0, 1, 30, 300]) for _ in range(count)]
    sizes[rng.randrange(count)] = 20_000
    for number, tokens in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        np.save(tmp_path / f"{number:02}.npy", tokens.reshape(-1, width) if width else tokens)
    corpus = open_corpus("tokens", tmp_path, seq_len=4, val_fraction=fraction, window=rng.choice([1, 4]))
    trained, validated = epoch(corpus), held(corpus)
    assert len(set(trained + validated)) == len(trained + validated) > sum(sizes) - 5
    assert len(validated) == pytest.approx(fraction * sum(sizes), rel=0.3)
    assert {3 * token // sum(sizes) for token in validated} == {0, 1, 2}


@pytest.mark.parametrize(
    ("files", "size", "wanted", "most_files"),
    [(1, 10**6, 10**4, 1), (250, 10**4, 25_000, 32), (10**5, 1000, 10**6, 1001), (50, 2**30 - 1, 2**23, 4)],
)
def test_one_percent_is_held_out_up_to_a_limit_and_from_few_files(files, size, wanted, most_files):
    shards = [Shard(str(number), str(number), size, "") for number in range(files)]
    validation = Plan.of(shards, None, everywhere=False).split(shards).validation
    assert sum(shard.size * shard.part.share for shard in validation) == pytest.approx(wanted, rel=0.01)
    assert len(validation) <= most_files
    assert int(validation[0].url) <= files / 4 and int(validation[-1].url) >= files * 3 // 4


def test_the_evaluated_tokens_are_an_even_sample_whatever_the_batch_seed_or_ranks(tmp_path, open_corpus):
    write(tmp_path, *(f"val/{number}.npy" for number in range(9)), "train/a.npy")
    sample = held(open_corpus("tokens", tmp_path, seq_len=4), max_tokens=72)
    assert [token // 1000 for token in sample] == sorted(list(range(9)) * 8)
    corpus = open_corpus("tokens", tmp_path, seq_len=4, seed=5, window=1)
    assert held(corpus, 32, max_tokens=72) == held(corpus, 9, max_batches=2) == sample
    shares = (flat(unpadded(corpus.validation(12, rank, 3, max_tokens=72))) for rank in range(3))
    assert sorted(flat(shares)) == sample
    assert len(held(corpus, 7)) == 9 * 400
