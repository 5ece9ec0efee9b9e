"""The user's own data format gives the stream that a built-in one gives for the same content."""

import gzip
import json
import sys

import numpy as np
import pytest

from hydratron.config.compose import compose
from hydratron.data import Corpus, describe, load_tokenizer
from hydratron.errors import UserError
from tests.plugins.oracle import IDEAS

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"  # noqa: E501


def batches(*overrides, tokenizer=None):
    cfg = compose([IDEAS, "data.seq_len=32", "data.val_fraction=0", *overrides]).data
    with Corpus(cfg, tokenizer=tokenizer, vocab_size=2048, seed=0) as corpus:
        stream = corpus.stream(2)
        found = [(each.tokens.tolist(), each.labels.tolist()) for each in (next(stream), next(stream))]
        return found, str(describe(stream)[0].origins[0])


def test_token_ids_from_compressed_files_with_arguments(tmp_path):
    documents = np.random.default_rng(0).integers(1, 99, (20, 13))
    (tmp_path / "ids.odd.gz").write_bytes(
        gzip.compress("\n".join(" ".join(map(str, d)) for d in documents).encode())
    )
    own = "data=tokens", f"data.path={tmp_path}/*.gz", "data.reader._target_=ideas.read_ids"
    for offset in 0, 5:
        np.save(tmp_path / "ids.npy", documents.ravel() + offset)
        assert (
            batches(*own, f"data.reader.offset={offset}")[0]
            == batches("data=tokens", f"data.path={tmp_path}/ids.npy")[0]
        )
    with pytest.raises(UserError, match=r"document 0: ideas\.read_ids must yield"):
        batches(*own, "data.reader.offset=-500")


def test_conversations_and_the_tokenizer_stays_as_it_was(tmp_path):
    pairs = [(f"what is {n}", f"it is {n}") for n in range(9)]
    (tmp_path / "a.dialogue").write_text("\n".join(map("|".join, pairs)))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in pairs))
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    chat, tokenizer = ("data=chat", f"data.chat_template={tmp_path}/t.jinja"), load_tokenizer("demo")
    own = f"data.path={tmp_path}/a.dialogue", "data.reader._target_=ideas.read_dialogues"
    found, origin = batches(*chat, *own, tokenizer=tokenizer)
    assert found == batches(*chat, f"data.path={tmp_path}/a.jsonl", tokenizer=tokenizer)[0]
    assert "a.dialogue, record " in origin and tokenizer.chat_template is None


def test_editing_a_reader_converts_again_and_its_error_has_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "a.txt").write_text("some words " * 200)
    run = (
        "data=text",
        f"data.path={tmp_path}/a.txt",
        f"code.dir={tmp_path}",
        "data.reader._target_=my_reader.read",
    )
    tokenizer, found = load_tokenizer("demo"), []
    for method in "lower()", "upper().strip()":
        (tmp_path / "my_reader.py").write_text(f"def read(file):\n    yield file.read().decode().{method}\n")
        found.append(tokenizer.decode(batches(*run, tokenizer=tokenizer)[0][0][0][0]))
    assert "words" in found[0] and "WORDS" in found[1]
    (tmp_path / "my_reader.py").write_text("def read(file):\n    yield 1 / 0\n")
    with pytest.raises(Exception, match=r'my_reader\.py", line 2'):
        batches(*run, tokenizer=tokenizer)
