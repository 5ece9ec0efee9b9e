"""Properties of the order, over shard sizes, layouts, batch sizes and stopping points."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hydratron.config.data import DataConfig
from hydratron.data import DIGEST_MODULUS, IGNORE, Corpus, describe
from hydratron.errors import UserError
from tests.data.corpora import flat, numbered_rows, take, unpadded, write_falcon, write_shards

ROWS = [0, 0, 1, 2, 3, 5, 8, 13, 3]  # the last shard is for validation
TOKENS = [0, 1, 1, 2, 3, 4, 7, 8, 21, 40]
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
subsets = st.sets(st.integers(0, 7), min_size=1).map(sorted)
legs = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 4)), min_size=3, max_size=5)
options = st.fixed_dictionaries({"window": st.integers(1, 4), "shuffle": st.booleans()})


def stream_of(number):
    return list(range(1000 * (number + 1), 1000 * (number + 1) + TOKENS[number]))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Examples choose their shards from here, so that each is converted only once."""
    folder = tmp_path_factory.mktemp("pool")
    write_falcon(folder, ROWS)
    for number in range(len(TOKENS)):
        np.save(folder / f"{number}.npy", np.array(stream_of(number), np.uint16))
    return folder


def falcon(pool, chosen):
    (pool / "chosen.json").write_text(json.dumps([f"{number:02}.pkl" for number in [*chosen, 8]]))
    return {"kind": "falcon", "path": str(pool / "chosen.json")}


def streams(pool, chosen):
    return {"kind": "tokens", "path": f"{pool}/[{''.join(map(str, chosen))}].npy", "val_fraction": 0}


def corpus_of(pool, source, seed=0, **options):
    cfg = DataConfig(**source, **options, seq_len=4, cache_dir=str(pool / ".cache"))
    return Corpus(cfg, vocab_size=20_000, seed=seed)


def check_resumes(make_corpus, legs, epoch_rows):
    """Trains in legs of (world size, rows per rank, steps), and compares with one rank that never stops."""
    rows, state = [], None
    for world_size, per_rank, steps in [*legs, (1, epoch_rows, 2)]:
        with make_corpus() as corpus:
            size = world_size * per_rank
            alone, *ranks = [corpus.stream(size)] + [
                corpus.stream(size, r, world_size) for r in range(world_size)
            ]
            for stream in [alone, *ranks] if state else []:
                stream.load_state_dict(json.loads(state))
            for _ in range(steps):
                batches = [next(rank) for rank in ranks]
                assert sum(batch.digest for batch in batches) % DIGEST_MODULUS == next(alone).digest
                rows += flat(batch.tokens.tolist() for batch in batches)
            (state,) = {json.dumps(rank.state_dict()) for rank in ranks}
    with make_corpus() as corpus:
        assert rows == take(corpus.stream(1), len(rows))
    return rows


@quick
@given(
    chosen=subsets.filter(lambda chosen: chosen[-1] > 1), legs=legs, options=options, seed=st.integers(0, 99)
)
def test_each_row_comes_once_an_epoch_however_the_run_is_resumed(pool, chosen, legs, options, seed):
    expected = flat(numbered_rows(number, ROWS[number]) for number in chosen)
    rows = check_resumes(lambda: corpus_of(pool, falcon(pool, chosen), seed, **options), legs, len(expected))
    for start in range(0, len(rows) - len(expected) + 1, len(expected)):
        epoch = rows[start : start + len(expected)]
        assert (sorted(epoch) if options["shuffle"] else epoch) == expected


@quick
@given(chosen=st.sets(st.integers(0, 9), min_size=4).map(sorted), legs=legs, options=options)
def test_token_streams_lose_only_an_epochs_last_partial_row(pool, chosen, legs, options):
    tokens = flat(stream_of(number) for number in chosen)
    count = len(tokens) // 4
    rows = check_resumes(lambda: corpus_of(pool, streams(pool, chosen), **options), legs, count)
    for start in range(0, len(rows) - count + 1, count):
        epoch = flat(rows[start : start + count])
        assert len(set(epoch)) == 4 * count and set(epoch) <= set(tokens)
        assert options["shuffle"] or epoch == tokens[: 4 * count]


@settings(quick, max_examples=15)
@given(weights=st.tuples(st.floats(0.1, 9), st.floats(0.1, 9)), legs=legs)
def test_a_blend_resumes_exactly_and_keeps_its_shares_throughout(pool, weights, legs):
    sources = {
        "rows": falcon(pool, [2, 3, 5]) | {"weight": weights[0]},
        "stream": streams(pool, [8, 9]) | {"weight": weights[1]},
    }
    rows = check_resumes(lambda: corpus_of(pool, {"kind": "blend", "sources": sources}), legs, 20)
    so_far = np.cumsum([row[0] < 9000 for row in rows])
    assert np.abs(so_far - np.arange(1, len(rows) + 1) * weights[0] / sum(weights)).max() <= 1


@quick
@given(chosen=subsets.filter(lambda c: c[-1] > 2), world_size=st.integers(1, 5), per_rank=st.integers(1, 3))
def test_validation_has_each_token_once_on_any_layout(pool, chosen, world_size, per_rank):
    source = {"kind": "tokens", "path": str(pool / "9.npy"), "val_path": streams(pool, chosen)["path"]}
    with corpus_of(pool, source, window=2) as corpus:
        ranks = [list(corpus.validation(world_size * per_rank, r, world_size)) for r in range(world_size)]
    batches = flat(zip(*ranks, strict=True))
    tokens = flat(stream_of(number) for number in chosen)
    assert {batch.tokens.shape for batch in batches} == {(per_rank, 4)}
    assert unpadded(batches) == [tokens[start : start + 4] for start in range(0, len(tokens) - 1, 4)]


def test_the_seed_and_the_epoch_shuffle_shards_and_rows_across_them(pool):
    def epochs(seed):
        with corpus_of(pool, falcon(pool, range(8)), seed) as corpus:
            stream = corpus.stream(32)
            return [take(stream, 1) for _ in range(6)]

    first = epochs(0)
    assert first == epochs(0) and first[0] != first[1] and first[0] != epochs(1)[0]
    assert len({epoch[0][0] // 1000 for epoch in first}) > 2
    assert np.count_nonzero(np.diff([row[0] // 1000 for row in first[0]])) > 8


def test_skipping_equals_reading_and_counts_epochs(pool):
    with corpus_of(pool, falcon(pool, range(8))) as corpus:
        read, skipped = corpus.stream(8, 1, 2), corpus.stream(8)
        assert [(next(read), read.epoch)[1] for _ in range(9)] == [0, 0, 0, 1, 1, 1, 1, 2, 2]
        skipped.skip(9)
        assert skipped.state_dict() == read.state_dict()
        samples = describe(read)
        assert [sample.tokens for sample in samples] == take(skipped, 1)
    for sample in samples:
        (origin,) = sample.origins
        number = int(origin.file[-6:-4])
        assert origin.unit == "row" and numbered_rows(number, ROWS[number])[origin.first] == sample.tokens


def test_the_digest_depends_on_the_order_of_rows(tmp_path, open_corpus):
    stream = open_corpus("falcon", write_falcon(tmp_path, [2, 1])).stream(2)
    seen = {(batch.tokens[0, 0], batch.digest) for batch in (next(stream) for _ in range(20))}
    assert len(seen) == len({digest for _, digest in seen}) == 2


def test_only_the_tail_of_a_files_last_row_is_padding(tmp_path, open_corpus):
    meta = write_shards(
        tmp_path, [[[5, 0, 0, 0], [0, 7, 0, 0]], [[1, 2, 3, 0], [0, 0, 0, 0]], [[8, 9, 0, 0]]]
    )
    corpus = open_corpus("falcon", meta, shuffle=False)
    batch = next(corpus.stream(4))
    assert batch.tokens.dtype == batch.labels.dtype == np.int64
    assert batch.tokens.tolist() == [[5, 0, 0, 0], [0, 7, 0, 0], [1, 2, 3, 0], [5, 0, 0, 0]]
    assert batch.labels.tolist()[:3] == [[0, 0, 0, IGNORE], [7] + [IGNORE] * 3, [2, 3, 0, IGNORE]]
    assert Counter(flat(next(corpus.validation(2)).labels.tolist())) == {9: 1, IGNORE: 7}


def test_seq_len_cuts_rows_anew(tmp_path, open_corpus):
    corpus = open_corpus("falcon", write_falcon(tmp_path, [2, 5]), seq_len=3, shuffle=False)
    assert unpadded([next(corpus.stream(3))]) == [[1000, 1001, 1002], [1003, 1004, 1005], [1006, 1007]]
    assert len(list(corpus.validation(2))) == 4 and len(list(corpus.validation(2, max_batches=3))) == 3


def test_a_corpus_without_a_row_and_an_uneven_batch_are_refused(pool):
    with corpus_of(pool, streams(pool, [0, 1, 3])) as corpus:
        with pytest.raises(UserError, match="too few training tokens for one row of 4"):
            next(corpus.stream(1))
        with pytest.raises(UserError, match="multiple of 4"):
            corpus.stream(6, 0, 4)
