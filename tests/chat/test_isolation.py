"""data.isolate_documents, for the kinds of data that are not conversations."""

import numpy as np
import pytest

from hydratron.data import IGNORE
from hydratron.errors import UserError
from tests.chat.chats import documents
from tests.data.corpora import write_jsonl, write_shards
from tests.data.test_tokens import build

TEXTS = ["abc", "defghijk", "l", "mnopqrstuvwxyz"]
CUT_INTO_ROWS = ["abc<text>", "defg", "hijk<text>", "l<text>", "m", "nopqrstu", "vwxyz<text>"]


def write(kind, folder, ids):
    if kind == "text":
        return write_jsonl(folder / "a.jsonl", TEXTS)
    if kind == "falcon":
        return write_shards(folder, [np.reshape([*ids, 0, 0], (4, 8)).tolist()] * 2).parent / "01.pkl"
    np.save(folder / "a.npy", ids)
    return folder / "a.npy"


@pytest.mark.parametrize("kind", ["text", "tokens", "falcon"])
def test_positions_restart_and_no_label_crosses(kind, letters, open_corpus, tmp_path):
    ids = letters.encode("".join(CUT_INTO_ROWS))
    files = {}
    for part in ("path", "val_path"):
        (tmp_path / part).mkdir()
        files[part] = write(kind, tmp_path / part, ids)
    if kind == "falcon":
        files["path"] = tmp_path / "path/meta.json"
    options = files | {"tokenizer": letters, "seq_len": 8, "shuffle": False}

    corpus = open_corpus(kind, isolate_documents=True, **options)
    expected = [(tuple(own := letters.encode(text)), (*own[1:], IGNORE)) for text in CUT_INTO_ROWS]
    assert documents(corpus.validation(3)) == expected
    assert documents([next(corpus.stream(3))]) == expected[:-1]
    plain = open_corpus(kind, **options).stream(3)
    assert next(plain).positions is None
    with pytest.raises(UserError, match=r"data\.isolate_documents was False"):
        corpus.stream(3).load_state_dict(plain.state_dict())


def test_megatrons_index_gives_the_boundaries(open_corpus, tmp_path):
    build(tmp_path / "a", [[[1, 2], [3]], [[4, 5]], [[6], [7, 8]]], np.uint16)
    corpus = open_corpus("tokens", tmp_path / "a", seq_len=8, val_fraction=0, isolate_documents=True)
    assert [ids for ids, _ in documents([next(corpus.stream(1))])] == [(1, 2, 3), (4, 5), (6, 7, 8)]


def test_tokens_without_boundaries_need_a_tokenizer(open_corpus, tmp_path):
    with pytest.raises(UserError, match=r"a\.npy does not say where its documents begin.*data\.tokenizer"):
        open_corpus("tokens", write("tokens", tmp_path, range(99)), isolate_documents=True)
