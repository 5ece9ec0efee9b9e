import json
import os
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hydratron.data import needs_tokenizer, prepare
from hydratron.data.formats._unpickle import RowLoader
from hydratron.errors import UserError
from tests.data.corpora import flat, packed, read_tokens, take, unpadded, write_falcon, write_shards

TABLE = np.array([[1, 255, 256, 65_535], [65_536, 0, 99_999, 7]])
SPELLINGS = {
    "lists": TABLE.tolist(),
    "array": TABLE.astype(np.uint32),
    "by column": np.asfortranarray(TABLE),
    "big-endian": TABLE.astype(">i4"),
    "list of arrays": list(TABLE),
    "NumPy scalars": [list(row) for row in TABLE],
}


def read(tmp_path, data):
    (tmp_path / "a.pkl").write_bytes(data)
    return read_tokens("falcon", tmp_path / "a.pkl")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_protocol_and_spelling_gives_the_same_tokens(tmp_path, spelling):
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert read(tmp_path, pickle.dumps(SPELLINGS[spelling], protocol)) == TABLE.ravel().tolist()


@pytest.mark.parametrize("protocol", [2, 5])
def test_rows_that_are_moved_out_while_loading_stay_whole(tmp_path, protocol):
    table = np.random.default_rng(0).integers(1, 66_000, (200, 1500))
    rows = table.tolist()
    rows[150] = rows[3]  # pickled as a reference
    rows[20:40] = [list(row) for row in table[20:40]]
    assert read(tmp_path, pickle.dumps(rows, protocol)) == flat(rows)


def test_loading_takes_a_fraction_of_the_memory_of_python_lists(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([[1000] * 2048 for _ in range(500)]))
    tracemalloc.start()
    with (tmp_path / "a.pkl").open("rb") as file:
        rows = RowLoader(file).load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 500 and peak < 10 * 500 * 2048  # lists take 40 bytes a token


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match=r"a\.pkl cannot be loaded: it refers to posix\.mkdir"):
        read(tmp_path, pickle.dumps([[1, MakesAFolder()]]))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps([[1, 2], [3, 4], [5]]), "row 2: it has 1 tokens, but row 0 has 2"),
        (pickle.dumps([[1, 2], [3, 4.0]]), "row 1: it is not a list of integers"),
        (pickle.dumps([[1, 2], "ab"]), "row 1: it is not a list of integers"),
        (pickle.dumps([1, 2]), "row 0: it is not a list of integers"),
        (pickle.dumps({"input_ids": [[1]]}), "holds a dict"),
        (pickle.dumps(TABLE.astype(object)), "type O8"),
        (pickle.dumps(TABLE.astype(float)), "type f8"),
        (pickle.dumps(TABLE.tolist())[:-5], "is cut off"),
        (b"", "is cut off"),
        (pickle.dumps([[1, 2]]) * 2, "goes on after the end"),
        (b"version 1 of some text", "cannot be loaded"),
    ],
)
def test_a_bad_pickle_is_named(tmp_path, data, message):
    with pytest.raises(UserError, match=rf"a\.pkl.*{message}"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ([[1, 2], [3, -4]], "row 1: token id -4 is negative"),
        ([[1, 2], [3, 4], [100_000, 5]], "row 2: token id 100000 is outside the vocabulary of 100000"),
        ([[1, 2, 3]], "row 0: it has 3 tokens, but the corpus's rows have 2"),
        ([[1, 2], [3]], "row 1: it has 1 tokens.* fill the last one up with id 0.$"),
    ],
)
def test_a_bad_shard_stops_every_rank_at_the_same_batch(tmp_path, open_corpus, shard, message):
    meta = write_shards(tmp_path, [[[1, 2], [3, 99_999]], shard, [[5, 6]]])
    corpus = open_corpus("falcon", meta, window=1, shuffle=False)
    for rank in range(2):
        stream = corpus.stream(2, rank, 2)
        assert take(stream, 1) == [[[1, 2], [3, 99_999]][rank]]
        with pytest.raises(UserError, match=rf"01\.pkl, {message}"):
            next(stream)
    with pytest.raises(UserError, match=message):
        prepare(corpus)


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ('["00.pkl", "gone.parquet", "01.pkl"]', r"gone\.parquet is missing"),
        ('["00.pkl"]', "nothing to train on: its last file is the validation set"),
        ('{"files": []}', "not a list of file names"),
        ('["00.pkl",', "not valid JSON"),
        ('["meta.json", "00.pkl"]', "not a file that data=falcon reads"),
    ],
)
def test_a_bad_meta_json_is_refused_before_anything_is_converted(tmp_path, open_corpus, meta, message):
    write_falcon(tmp_path, [1, 1]).write_text(meta)
    with pytest.raises(UserError, match=message):
        open_corpus("falcon", tmp_path / "meta.json")


def test_parquet_names_mean_the_packed_file_where_there_is_one(tmp_path, open_corpus, tokenizer):
    shards, meta, texts = tmp_path / "shards", tmp_path / "meta.json", ["A first page.", "And a second one."]
    write_shards(shards, [[[1, 2, 3]], [[4, 5, 6]]])
    for name in ("00", "raw"):
        pq.write_table(pa.table({"text": ["no", "no"], "content": texts}), shards / f"{name}.parquet")
    meta.write_text(json.dumps(["00.parquet", str(shards / "01.pkl")]), "utf-8-sig")
    assert not needs_tokenizer(open_corpus("falcon", meta, root=shards).cfg)

    meta.write_text(json.dumps(["00.parquet", "raw.parquet", "01.parquet"]))
    corpus = open_corpus("falcon", meta, root=shards, tokenizer=tokenizer, shuffle=False)
    tokens = [1, 2, 3, *packed(tokenizer, texts)]
    assert needs_tokenizer(corpus.cfg) and corpus.seq_len == 3
    assert flat(take(corpus.stream(1), len(tokens) // 3)) == tokens[: len(tokens) // 3 * 3]
    assert unpadded(corpus.validation(4)) == [[4, 5, 6]]
    with pytest.raises(UserError, match=r"raw\.parquet holds raw text.*data\.tokenizer"):
        open_corpus("falcon", meta, root=shards)
