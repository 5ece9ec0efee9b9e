import json
import pickle
import shutil

import numpy as np
import pytest

from hydratron.data import describe
from hydratron.errors import UserError
from tests.data.corpora import flat, numbered_rows, take, unpadded, write_falcon


def stopped(corpus, batches=1):
    stream = corpus.stream(2)
    stream.skip(batches)
    return stream


def resumed(corpus, state):
    stream = corpus.stream(2)
    stream.load_state_dict(json.loads(json.dumps(state)))
    return stream


def test_a_moved_corpus_resumes_without_opening_consumed_shards(tmp_path, open_corpus):
    options = {"window": 2, "shuffle": False, "seq_len": 4, "val_fraction": 0}
    (tmp_path / "old").mkdir()
    for number in range(12):
        np.save(tmp_path / f"old/{number:02}.npy", np.arange(7 * number, 7 * number + 7))
    state = stopped(open_corpus("tokens", tmp_path / "old", **options), 4).state_dict()
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    for number in range(4):
        path = tmp_path / f"new/{number:02}.npy"
        path.write_bytes(b"?" * path.stat().st_size)
    stream = resumed(open_corpus("tokens", tmp_path / "new", **options), state)
    assert flat(take(stream, 6)) == list(range(32, 80))


def test_the_state_does_not_grow_with_the_corpus(tmp_path, open_corpus):
    state = stopped(open_corpus("falcon", write_falcon(tmp_path, [3] * 90))).state_dict()
    assert len(json.dumps(state)) < 800


@pytest.mark.parametrize(
    ("number", "rows", "message"),
    [
        (0, numbered_rows(0, 4), "00.pkl has another size"),
        (1, numbered_rows(9, 3), "content of 01.pkl is different"),
    ],
)
def test_a_changed_shard_is_refused_by_name(tmp_path, open_corpus, number, rows, message):
    meta, options = write_falcon(tmp_path, [3] * 6), {"window": 2, "shuffle": False}
    state = stopped(open_corpus("falcon", meta, **options)).state_dict()
    (tmp_path / f"{number:02}.pkl").write_bytes(pickle.dumps(rows))
    with pytest.raises(UserError, match=message):
        resumed(open_corpus("falcon", meta, **options), state)


def as_format_1(state):
    added = ("legacy", "prefix", "ignore_keys", "reach", "used_sizes", "used_samples", "validation")
    kept = {key: value for key, value in state["sources"]["main"].items() if key not in added}
    return state | {"version": 1, "sources": {"main": kept | {"held_out": 1.0}}}


@pytest.mark.parametrize("stored", [dict, as_format_1])
@pytest.mark.parametrize("repaired_rows", [3, 5])
def test_a_bad_shard_leaves_the_stream_in_place_and_may_be_repaired(
    tmp_path, open_corpus, stored, repaired_rows
):
    meta, options = write_falcon(tmp_path, [3] * 6), {"window": 1, "shuffle": False, "vocab_size": 9999}
    (tmp_path / "03.pkl").write_bytes(pickle.dumps(numbered_rows(20, 3)))
    stream = open_corpus("falcon", meta, **options).stream(2)
    rows = take(stream, 4)
    before = stream.state_dict()
    with pytest.raises(UserError, match=r"03\.pkl, row 0"):
        next(stream)
    assert stream.state_dict() == before

    (tmp_path / "03.pkl").write_bytes(pickle.dumps(numbered_rows(3, repaired_rows)))
    rows += take(resumed(corpus := open_corpus("falcon", meta, **options), stored(before)), 8)
    assert rows == take(open_corpus("falcon", meta, **options).stream(2), 12)
    with pytest.raises(UserError, match=r"03\.pkl"):
        corpus.stream(2).load_state_dict(stored(before), exact=True)
    (tmp_path / "00.pkl").write_bytes(pickle.dumps(numbered_rows(0, 4)))
    with pytest.raises(UserError, match="size"):
        resumed(open_corpus("falcon", meta, **options), stored(before))


def test_repairs_that_change_the_sizes_leave_the_held_out_part_alone(tmp_path, open_corpus):
    for number in range(80):
        np.save(tmp_path / f"{number:02}.npy", 1000 * number + np.arange(200))
    options = {"shuffle": False, "seq_len": 8, "val_fraction": 0.1}
    corpus = open_corpus("tokens", tmp_path, **options)
    state, held = stopped(corpus, 20).state_dict(), unpadded(corpus.validation(1))
    for number in sorted(set(range(60, 80)) - {token // 1000 for token in flat(held)})[:3]:
        np.save(tmp_path / f"{number:02}.npy", 1000 * number + np.arange(900))
    repaired = open_corpus("tokens", tmp_path, **options)
    assert unpadded(repaired.validation(1)) != held
    assert take(resumed(repaired, state), 30) == take(stopped(corpus, 20), 30)
    assert unpadded(repaired.validation(1)) == held


def test_a_corpus_of_the_same_names_and_sizes_is_no_repair(tmp_path, open_corpus):
    meta, options = write_falcon(tmp_path, [2] * 5), {"window": 1, "shuffle": False}
    state = stopped(open_corpus("falcon", meta, **options), 2).state_dict()
    for number in range(4):
        (tmp_path / f"{number:02}.pkl").write_bytes(pickle.dumps(numbered_rows(number + 9, 2)))
    with pytest.raises(UserError, match="content of several files is different"):
        resumed(open_corpus("falcon", meta, **options), state)


def test_one_changed_token_deep_inside_the_current_window_is_refused(tmp_path, open_corpus):
    tokens = np.ones(500_000, np.uint16)
    np.save(tmp_path / "a.npy", tokens)
    state = stopped(open_corpus("tokens", tmp_path / "a.npy")).state_dict()
    tokens[123_456] = 2
    np.save(tmp_path / "a.npy", tokens)
    with pytest.raises(UserError, match=r"content of a\.npy is different"):
        resumed(open_corpus("tokens", tmp_path / "a.npy"), state)


def test_other_changes_are_refused_by_name(tmp_path, open_corpus):
    meta = write_falcon(tmp_path, [3] * 5)
    meta.write_text('["00.pkl", "01.pkl", "02.pkl", "04.pkl"]')
    corpus = open_corpus("falcon", meta)
    state = stopped(corpus).state_dict()
    for name, value in {"seed": 1, "shuffle": False, "seq_len": 2, "window": 1}.items():
        with pytest.raises(UserError, match=f"{name} was .* and is {value}"):
            resumed(open_corpus("falcon", meta, **{name: value}), state)
    with pytest.raises(UserError, match="format version 0"):
        resumed(corpus, state | {"version": 0})
    for numbers, message in {
        "01234": r"03\.pkl is new",
        "014": "had 3 .* has 2",
        "1024": "another order",
    }.items():
        meta.write_text(json.dumps([f"0{number}.pkl" for number in numbers]))
        with pytest.raises(UserError, match=message):
            resumed(open_corpus("falcon", meta), state)


def test_sources_go_on_where_they_stopped_when_a_blend_changes(tmp_path, open_corpus):
    meta = write_falcon(tmp_path, [5, 6, 2])
    np.save(tmp_path / "code.npy", np.arange(50_000, 50_400))
    main = {"kind": "falcon", "path": str(meta)}
    code = {"kind": "tokens", "path": str(tmp_path / "code.npy"), "val_fraction": 0.1}

    def blend(**weights):
        sources = {name: {"main": main}.get(name, code) | {"weight": w} for name, w in weights.items()}
        return open_corpus("blend", sources=sources, seq_len=4)

    stream = open_corpus("falcon", meta).stream(2)
    rows = {"main": take(stream, 2), "code": []}
    with pytest.raises(UserError, match=r"name its corpus data\.sources\.main"):
        resumed(blend(code=1), stream.state_dict())
    for weights, expected in [((1, 1), 6), ((1, 3), 3), ((0, 1), 0), ((2, 1), 8)]:
        stream = resumed(blend(main=weights[0], code=weights[1]), stream.state_dict())
        samples = flat(describe(stream) for _ in range(6))
        assert sum(sample.source == "main" for sample in samples) == expected
        for sample in samples:
            rows[sample.source].append(sample.tokens)
    for name, got in rows.items():
        alone = open_corpus("blend", sources={name: {"main": main}.get(name, code)}, seq_len=4)
        assert got == take(alone.stream(1), len(got))
    with pytest.raises(UserError, match=r"data\.sources\.code is gone"):
        resumed(blend(main=1), stream.state_dict())
    validation = unpadded(blend(main=1, code=1).validation(2))
    assert sorted(flat(validation))[:8] == flat(numbered_rows(2, 2)) and len(flat(validation)) == 48
    assert [row[0] // 1000 for row in validation[:2]] == [50, 3]
