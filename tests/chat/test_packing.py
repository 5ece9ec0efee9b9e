"""Conversations through the cache and the stream."""

import json
import logging
from itertools import islice

import numpy as np
import pytest

from hydratron.data.chat.packing import pack
from hydratron.errors import UserError
from tests.chat.chats import (
    SHORT_TEMPLATE,
    by_hand,
    chat,
    documents,
    letter_tokenizer,
    random_chats,
    write_chats,
)
from tests.data.corpora import take, write_falcon


@pytest.mark.parametrize("seed", range(8))
def test_uneven_lengths_fill_the_rows(seed):
    random = np.random.default_rng(seed)
    room = random.choice([1024, 2048, 8192])
    lengths = random.lognormal(random.uniform(4, 6), random.uniform(0.6, 1.2), 3000).astype(int) + 10
    lengths = lengths[lengths <= room]
    filled = np.bincount(pack(lengths, room), lengths)
    assert filled.max() <= room
    assert filled.mean() >= 0.95 * room


def test_many_small_files_give_each_conversation_once_and_whole(letters, open_corpus, tmp_path):
    chats = random_chats(120, longest=20)
    for number in range(41):  # the last one is empty
        write_chats(tmp_path / f"chats/{number:02}.jsonl", chats[3 * number : 3 * number + 3])
    corpus = open_corpus("chat", tmp_path / "chats", tokenizer=letters, seq_len=128, val_fraction=0.11)
    expected = [by_hand(letters, messages) for messages in chats]
    held = documents(batch for rank in range(3) for batch in corpus.validation(3, rank, 3))
    assert 8 <= len(held) <= 20

    stream = corpus.stream(corpus.epoch_rows())
    first, second = documents([next(stream)]), documents([next(stream)])
    assert stream.epoch == 2
    assert first != second
    assert sorted(first) == sorted(second) == sorted(set(expected) - set(held))
    assert sum(len(ids) for ids, _ in first) >= 0.95 * 128 * corpus.epoch_rows()


def test_chats_are_held_out_of_every_file_by_its_size(letters, open_corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hydratron")
    write_chats(tmp_path / "chats/a.jsonl", [chat("a", f"{number:04}") for number in range(3000)])
    write_chats(tmp_path / "chats/b.jsonl", [chat("b", f"{number:04}") for number in range(25)])
    held = documents(open_corpus("chat", tmp_path / "chats", tokenizer=letters).validation(4))
    numbers = [int(letters.decode(ids[5:9])) for ids, _ in held if letters.decode(ids[1]) == "a"]
    assert sorted(number // 100 for number in numbers) == list(range(30)) and len(held) <= 31
    assert f"Held out for validation: {len(held)} conversation(s)" in caplog.text


def test_the_texts_of_one_conversation_are_held_out_together(open_corpus, tmp_path):
    letters = letter_tokenizer(SHORT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    chats = [chat(f"{number:02}", "<think>a</think>b", "c", "d") for number in range(40)]
    (path := tmp_path / "a.json").write_text(json.dumps([{"messages": each} for each in chats]))
    corpus = open_corpus("chat", path, tokenizer=letters, seq_len=64, val_fraction=0.25)
    held, trained = documents(corpus.validation(1)), documents([next(corpus.stream(corpus.epoch_rows()))])
    assert (len(held), len(trained)) == (20, 60)
    assert not {ids[:3] for ids, _ in held} & {ids[:3] for ids, _ in trained}


def test_conversations_that_are_too_long(letters, open_corpus, tmp_path, caplog):
    fits, long_reply, long_prompt = chat("a", "b" * 13), chat("a", "b" * 14 + "c" * 9), chat("a" * 30, "b")
    path = write_chats(tmp_path / "a.jsonl", [fits, long_reply, long_prompt])

    def corpus(**options):
        return open_corpus("chat", path, tokenizer=letters, val_fraction=0, **{"seq_len": 20} | options)

    def epoch(corpus):
        return documents([next(corpus.stream(corpus.epoch_rows()))])

    count = "2 of 3 conversations are longer than 20 tokens, the first at .*a.jsonl, line 2"
    caplog.set_level(logging.INFO, "hydratron")
    assert epoch(corpus(too_long="drop")) == [by_hand(letters, fits)]
    assert "2 dropped, 0 truncated" in caplog.text

    ids, labels = by_hand(letters, long_reply)
    truncating = corpus(too_long="truncate", shuffle=False)
    assert epoch(truncating) == [by_hand(letters, fits), (ids[:20], (*labels[:19], -100))]
    assert "1 dropped, 1 truncated" in caplog.text
    assert len(epoch(corpus(seq_len=37))) == 3
    with pytest.raises(UserError, match=f"{count}.*data.seq_len=37 fits all"):
        epoch(corpus())
    with pytest.raises(UserError, match="none is left"):
        epoch(corpus(seq_len=8, too_long="drop"))


def test_a_blend_resumes_exactly_on_other_ranks(letters, open_corpus, tmp_path):
    path = write_chats(tmp_path / "a.jsonl", random_chats(30, longest=3))
    sources = {
        "chat": {"kind": "chat", "path": str(path), "weight": 2.0},
        "web": {"kind": "falcon", "path": str(write_falcon(tmp_path / "web", [8, 8, 8]))},
    }
    corpus = open_corpus("blend", tokenizer=letters, sources=sources, seq_len=32)
    stream = corpus.stream(1)
    stream.skip(corpus.epoch_rows() - 1)
    assert stream.epoch == 0
    stream.skip(1)
    assert stream.epoch == 1

    whole = next(corpus.stream(60))
    web = whole.tokens[:, 0] >= 1000
    assert web.sum() == 20
    assert (whole.positions[web] == np.arange(32)).all()
    assert (whole.labels[web, :-1] == whole.tokens[web, 1:]).all()
    state, batches = corpus.stream(1).state_dict(), []
    for size, world in [(7, 1), (12, 3), (16, 2), (25, 5)]:
        for rank in range(world):
            stream = corpus.stream(size, rank, world)
            stream.load_state_dict(state)
            batches.append(next(stream))
        state = json.loads(json.dumps(stream.state_dict()))
    assert documents(batches) == documents([whole])


def test_a_change_misses_the_cache_and_is_refused_at_resume(letters, open_corpus, tmp_path):
    chats = random_chats(20, longest=3)
    path = write_chats(tmp_path / "a.jsonl", chats)
    (tmp_path / "other.jinja").write_text(SHORT_TEMPLATE.replace("{{ ' ' }}", "!"))

    def stream(**options):
        options = {"tokenizer": letter_tokenizer(), "seq_len": 32} | options
        return open_corpus("chat", path, **options).stream(2)

    take(first := stream(), 1)
    changes = {
        "the chat template": {"chat_template": str(tmp_path / "other.jinja")},
        "data.seq_len was 32": {"seq_len": 40},
        "data.too_long was error": {"too_long": "drop"},
        "data.ignore_keys was None": {"ignore_keys": ["label"]},
    }
    for cause, change in changes.items():
        with pytest.raises(UserError, match=cause):
            stream(**change).load_state_dict(first.state_dict())
    found = documents(islice(stream(**changes["the chat template"]), 2))
    assert {letters.decode(ids[-1]) for ids, _ in found} == {"!"}


def test_a_template_is_taken_from_another_tokenizer(letters, open_corpus, tmp_path):
    letters.save_pretrained(tmp_path / "instruct")
    path, base = tmp_path / "a.jsonl", letter_tokenizer(template=None)
    write_chats(path, random_chats(2, longest=3))
    corpus = open_corpus(
        "chat", path, tokenizer=base, chat_template=str(tmp_path / "instruct"), val_fraction=0
    )
    assert (corpus.tokenizer.chat_template, base.chat_template) == (SHORT_TEMPLATE, None)
    with pytest.raises(UserError, match=r"missing\.jinja cannot be loaded"):
        open_corpus("chat", path, tokenizer=base, chat_template=str(tmp_path / "missing.jinja"))


@pytest.mark.parametrize(
    ("kind", "option"),
    [("text", {"chat_template": "a"}), ("text", {"too_long": "drop"}), ("chat", {"window": 9})],
)
def test_an_option_without_effect_is_refused(kind, option, open_corpus):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        open_corpus(kind, "a.jsonl", **option)
