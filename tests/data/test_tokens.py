import numpy as np
import pytest

from hydratron.data import describe, prepare
from hydratron.errors import UserError
from tests.data.corpora import flat, read_tokens, take, unpadded


def build(prefix, documents, dtype):
    """Has Megatron's own builder write the files. A document is a list of sequences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        builder.add_document(np.array(flat(sequences), dtype), [len(each) for each in sequences])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize(("dtype", "top"), [(np.uint16, 65_535), (np.int32, 99_999)])
def test_megatrons_files_are_read_as_written(tmp_path, open_corpus, dtype, top):
    build(tmp_path / "web.v1", [[[1, 2], [3]], [[top, 0]], [[6], [7, 8, 9]]], dtype)
    build(tmp_path / "empty", [], dtype)
    for name in ("web.v1", "web.v1.bin", "web.v1.idx", "*.bin", ""):
        corpus = open_corpus("tokens", tmp_path / name, seq_len=4, shuffle=False, val_fraction=0)
        assert take(corpus.stream(3), 1) == [[1, 2, 3, top], [0, 6, 7, 8], [1, 2, 3, top]]
    assert [str(sample.origins[0]) for sample in describe(corpus.stream(2))] == [
        f"{tmp_path}/web.v1.bin, documents 0-1 (tokens 0-3)",
        f"{tmp_path}/web.v1.bin, documents 1-2 (tokens 4-7)",
    ]
    assert not corpus.has_validation and list(corpus.validation(2)) == []
    with pytest.raises(UserError, match=rf"web\.v1\.bin, document 1: token id {top} is outside"):
        prepare(open_corpus("tokens", tmp_path, vocab_size=top))


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("a.bin", 6, r"a\.bin is cut off in document 1"),
        ("a.idx", 40, r"a\.idx is cut off"),
        ("a.idx", None, r"a\.idx is missing"),
        ("a.bin", None, r"belongs to .*a\.idx is missing"),
    ],
)
def test_a_damaged_pair_is_named(tmp_path, open_corpus, name, keep, message):
    for prefix in "ab":
        build(tmp_path / prefix, [[[1, 2]], [[3, 4]], [[5, 6]]], np.uint16)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(UserError, match=message):
        next(open_corpus("tokens", tmp_path, seq_len=2).stream(1))


def test_a_local_array_is_mapped_where_it_lies(tmp_path, open_corpus):
    table = np.arange(100_000).reshape(1000, 100)
    np.save(tmp_path / "a.npy", table)
    corpus = open_corpus("tokens", tmp_path / "a.npy")
    assert corpus.seq_len == 100
    assert len(held := unpadded(corpus.validation(4))) == 10
    assert sorted(held + take(corpus.stream(990), 1)) == table.tolist()
    assert sum(path.stat().st_size for path in (tmp_path / ".cache").rglob("*") if path.is_file()) < 1000


def test_any_integer_layout_gives_the_same_tokens(tmp_path):
    table = np.arange(65_530, 65_542).reshape(3, 4)
    for array in (table.astype(">u4"), np.asfortranarray(table), table.ravel().astype(np.uint64)):
        np.save(tmp_path / "a.npy", array)
        assert read_tokens("tokens", tmp_path / "a.npy") == table.ravel().tolist()


@pytest.mark.parametrize(
    ("array", "keep", "message"),
    [
        (np.ones(4), None, "holds float64"),
        (np.array([[1], [2, 3]], object), None, "holds object"),
        (np.ones((2, 2, 2), int), None, r"shape \(2, 2, 2\)"),
        (np.ones((4, 2), int), -20, "cut off in row 2"),
        (np.ones(4, int), 20, r"not a \.npy file"),
    ],
)
def test_a_bad_array_is_named(tmp_path, array, keep, message):
    path = tmp_path / "a.npy"
    np.save(path, array)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=rf"a\.npy.*{message}"):
        read_tokens("tokens", path)


def test_a_validation_set_without_targets_is_an_error(tmp_path, open_corpus):
    np.save(tmp_path / "train.npy", np.arange(9))
    np.save(tmp_path / "val.npy", np.arange(1))
    with pytest.raises(UserError, match=r"nothing to predict \(.*val\.npy\)"):
        list(open_corpus("tokens", tmp_path, val_path=tmp_path / "val.npy").validation(2))
