import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from hydratron.data import describe, encoder, load_tokenizer, prepare
from hydratron.data.formats import _records
from hydratron.errors import UserError
from tests.data.corpora import flat, packed, read_tokens, take, unpadded, write_jsonl

TEXTS = ["One line.\nAnother, with a gap:\n\n", "Grüße\u2028aus 東京\x85 🙂", ' "quoted" ], [ ']
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def parquet(**columns):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), buffer, row_group_size=2)
    return buffer.getvalue().to_pybytes()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def prose(words):
    choices = [
        "the",
        "don't",
        "3.14159",
        "東京。",
        "\n\n",
        "  ",
        "<|endoftext|>",
        "self.value_of(x)",
        "Über,",
    ]
    return " ".join(random.Random(0).choices(choices, k=words))


CONTAINERS = {
    "a.jsonl": LINES.encode(),
    "windows.JSONL": ("\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "content.ndjson": LINES.replace('"text"', '"content"').rstrip().encode(),
    "with-empty.jsonl": ('{"text": ""}\n' + LINES).encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS).encode(),
    "lines.json.gz": gzip.compress(LINES.encode()),
    "a.jsonl.BZ2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "two-frames.jsonl.zst": zstd(LINES.encode()[:20]) + zstd(LINES.encode()[20:]),
    "a.parquet": parquet(id=[1, 2, 3], content=TEXTS),
    "a.parquet.gz": gzip.compress(parquet(text=TEXTS)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_tokens_of_transformers(tmp_path, tokenizer, monkeypatch, name):
    monkeypatch.setattr(_records, "BLOCK", 7)  # so that values straddle blocks
    (tmp_path / name).write_bytes(CONTAINERS[name])
    assert read_tokens("text", tmp_path / name, tokenizer) == packed(tokenizer, TEXTS)


def test_a_txt_file_is_one_document_whatever_its_line_ends(tmp_path, tokenizer):
    (tmp_path / "a.TXT").write_bytes("".join(TEXTS).replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_tokens("text", tmp_path / "a.TXT", tokenizer) == packed(tokenizer, ["".join(TEXTS)])


def llama_style(text):
    """It marks the start of whatever it is given, so that cutting a document carelessly shows."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    backend.pre_tokenizer = None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("text", [prose(3000), prose(3000).replace(" ", "")], ids=["words", "no spaces"])
def test_a_long_document_in_passages_has_the_tokens_of_the_whole(tmp_path, tokenizer, monkeypatch, text):
    monkeypatch.setattr(encoder, "PASSAGE", 300)
    monkeypatch.setattr(_records, "BLOCK", 1000)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    for each in (tokenizer, llama_style(text), ByT5Tokenizer()):
        assert read_tokens("text", tmp_path / "a.txt", each) == packed(each, [text])


def test_large_ids_survive_and_leftover_truncation_is_ignored(tmp_path):
    backend = Tokenizer(models.WordLevel({f"w{number}": number for number in range(70_000)}, "w1"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0")
    tokenizer("w2 w3 w4", truncation=True, max_length=2)
    path = write_jsonl(tmp_path / "a.jsonl", ["w65535 w65536 w69999"], field="body")
    assert read_tokens("text", path, tokenizer, field="body") == [65_535, 65_536, 69_999, 0]


BAD = {
    "a.jsonl": (b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
    "field.jsonl": (
        b'{"body": "a"}\n',
        r"line 1: there is no field 'text' or 'content'.*'body'.*data\.field",
    ),
    "null.jsonl": (b'{"text": "a"}\n{"text": null}\n', "line 2, field 'text': expected text but found None"),
    "surrogate.jsonl": (b'{"text": "a\\n\\ud800"}\n', "line 1: the text is not valid UTF-8"),
    "long.jsonl": (b'{"text": "a"}\n{"text": "%s"}\n' % (b"a" * 2000), "line 2: a record is longer"),
    "latin1.txt": (b"a\nb\ncaf\xe9\n", "line 3: the text is not valid UTF-8"),
    "utf16.txt": ("a few words".encode("utf-16-le"), "line 1: .*UTF-16.*Save it as UTF-8"),
    "russian.txt": ("добрый день друзья".encode("utf-16-be"), "UTF-16"),
    "marked.txt": ("a few words".encode("utf-16"), "UTF-16"),
    "appended.txt": (b"a\nb\n" + "more".encode("utf-32-le"), "line 3: .*UTF-32"),
    "utf16.jsonl": (LINES.encode("utf-16-le"), "line 1: .*UTF-16"),
    "utf16.json": (json.dumps(TEXTS).encode("utf-16-be"), "line 1: .*UTF-16"),
    "cut.json": (b'[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
    "comma.json": (b'[\n{"text": "a"},\n{"text":\n "b",,}\n]', "line 4: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "could not be decompressed"),
    "cut.jsonl.zst": (zstd(LINES.encode())[:-9], "could not be decompressed"),
    "cut.parquet": (parquet(text=TEXTS)[:-9], "is cut off"),
    "null.parquet": (parquet(text=["a", "b", None]), "row 2, field 'text'"),
    "column.parquet": (parquet(body=TEXTS), "row 0: there is no field.*'body'"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_text_is_named_with_its_line(tmp_path, tokenizer, monkeypatch, name):
    monkeypatch.setattr(_records, "MAX_RECORD", 1000)
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(UserError, match=rf"{name}.*{BAD[name][1]}"):
        read_tokens("text", tmp_path / name, tokenizer)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 10**6 + "]" * 10**6, "nested"), ("9" * 5000, "digits")],
    ids=["deep", "long"],
)
def test_json_that_python_cannot_hold_is_named(tmp_path, tokenizer, name, value, cause):
    (tmp_path / name).write_text(f'{{"text": "a"}}\n{{"text": "b", "more": {value}}}\n')
    with pytest.raises(UserError, match=f"{name}, line 2: .*{cause}"):
        read_tokens("text", tmp_path / name, tokenizer)


def test_a_single_small_file_has_a_part_held_out(tmp_path, open_corpus, tokenizer):
    (tmp_path / "a.txt").write_text(prose(400), "utf-8")
    tokens, parts = packed(tokenizer, [prose(400)]), []
    for seed, seq_len in [(0, 64), (1, 50)]:
        options = {"tokenizer": tokenizer, "seed": seed, "seq_len": seq_len, "shuffle": False}
        corpus = open_corpus("text", tmp_path / "a.txt", **options)
        parts.append(held := flat(unpadded(corpus.validation(4))))
        assert abs(len(held) - len(tokens) / 100) < 2
        trained = flat(take(corpus.stream((len(tokens) - len(held)) // seq_len), 1))
        whole = (trained[:at] + held + trained[at:] for at in range(len(trained)))
        assert tokens[: len(trained) + len(held)] in whole
    assert parts[0] == parts[1]
    assert str(describe(corpus.stream(2))[1].origins[0]) == f"{tmp_path}/a.txt, tokens 50-99"


def with_beginning(tokenizer, template):
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.add_special_tokens(["<s>", "<|eot|>"])
    special = [(token, backend.token_to_id(token)) for token in ("<s>", "<|eot|>")]
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|eot|>")


@pytest.mark.parametrize("template", ["<s> $A", "$A", "<s> $A <|eot|>"])
def test_a_document_begins_as_the_tokenizer_begins_a_text(tmp_path, tokenizer, monkeypatch, template):
    monkeypatch.setattr(encoder, "PASSAGE", 300)
    tokenizer, texts = with_beginning(tokenizer, template), [*TEXTS, prose(400)]
    ending = [] if template.endswith(">") else [tokenizer.eos_token_id]
    expected = flat(tokenizer(text).input_ids + ending for text in texts)
    assert expected.count(tokenizer.bos_token_id) == len(texts) * template.startswith("<s>")
    assert read_tokens("text", write_jsonl(tmp_path / "a.jsonl", texts), tokenizer) == expected


def test_the_token_between_documents_can_be_named(tmp_path, open_corpus, tokenizer):
    instruct, path = with_beginning(tokenizer, "<s> $A"), write_jsonl(tmp_path / "a.jsonl", ["a", "b"])
    options = {"tokenizer": instruct, "seq_len": 6, "val_fraction": 0}
    corpus = open_corpus("text", path, separator="<|endoftext|>", **options)
    assert describe(corpus.stream(1), instruct)[0].text == "<s>a<|endoftext|><s>b<|endoftext|>"
    assert corpus.stop_tokens == [tokenizer.eos_token_id]
    with pytest.raises(UserError, match=r"data\.separator is another"):
        open_corpus("text", path, **options).stream(1).load_state_dict(corpus.stream(1).state_dict())
    with pytest.raises(UserError, match=r"</s> is no token.*<\|eot\|>"):
        open_corpus("text", path, separator="</s>", **options)
    np.save(tmp_path / "a.npy", np.array([5, 0, 6, 7, 0, 8]))
    with pytest.raises(UserError, match="raw text, and there are none"):
        open_corpus("tokens", tmp_path / "a.npy", separator="<|endoftext|>", **options)
    corpus = open_corpus(
        "tokens", tmp_path / "a.npy", separator="<|endoftext|>", isolate_documents=True, **options
    )
    assert next(corpus.stream(1)).positions.tolist() == [[0, 1, 0, 1, 2, 0]]


def test_a_stray_nul_is_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("one\0two")
    assert read_tokens("text", tmp_path / "a.txt", tokenizer) == packed(tokenizer, ["one\0two"])


def test_line_ends_do_not_move_the_held_out_part(tmp_path, open_corpus, tokenizer):
    text, held = prose(2000), []
    (tmp_path / "a.txt").write_text(text, "utf-8")
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / "b.txt").write_bytes(data)
        held.append(unpadded(open_corpus("text", tmp_path, tokenizer=tokenizer).validation(1)))
    assert held[0] == held[1] != []


def test_whole_documents_are_held_out_and_samples_name_their_lines(tmp_path, open_corpus, tokenizer, caplog):
    texts = [f"This is document number {number}." for number in range(100, 160)]
    (tmp_path / "deep").mkdir()
    for name, start in [("a.jsonl", 0), ("deep/b.jsonl", 30), ("deep/c.jsonl", 58)]:
        write_jsonl(tmp_path / name, texts[start : {0: 30, 30: 58, 58: 60}[start]])
    (tmp_path / "README.md").touch()
    corpus = open_corpus("text", tmp_path, tokenizer=tokenizer, seq_len=32, val_fraction=0.1)
    assert "README.md" in caplog.text
    *held, rest = tokenizer.decode(flat(unpadded(corpus.validation(2)))).split(tokenizer.eos_token)
    assert rest == "" and 5 <= len(held) <= 7 and set(held) < set(texts)
    for sample in describe(corpus.stream(8), tokenizer):
        origin = sample.origins[0]
        offset = {"a": 0, "b": 30, "c": 58}[Path(origin.file).stem]
        assert origin.unit == "line" and sample.text == tokenizer.decode(sample.tokens)
        assert sample.text.split(tokenizer.eos_token)[0] in texts[offset + origin.first - 1]


def test_another_tokenizer_or_field_misses_the_cache_and_cannot_resume(tmp_path, open_corpus, tokenizer):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"text": prose(30), "title": prose(9)}))
    state = None
    for each, field, cause in [
        (tokenizer, None, ""),
        (llama_style(prose(99)), None, "tokenizer"),
        (tokenizer, "title", "field"),
    ]:
        stream = open_corpus(
            "text", path, tokenizer=each, field=field, seq_len=8, shuffle=False, val_fraction=0
        ).stream(1)
        assert take(stream, 1) == [packed(each, [prose(9)])[:8]]
        state = state or stream.state_dict()
        if cause:
            with pytest.raises(UserError, match=rf"data\.{cause}"):
                stream.load_state_dict(state)
    assert len(list(tmp_path.glob(".cache/shards/*/*/entry"))) == 3


def test_the_demo_corpus_and_its_tokenizer(tmp_path, open_corpus, tokenizer, demo_cache):
    assert len(tokenizer) == 2048 and tokenizer.decode(tokenizer.encode(TEXTS[1])) == TEXTS[1]
    assert load_tokenizer("demo", str(tmp_path / "again")).get_vocab() == tokenizer.get_vocab()
    corpus = open_corpus("demo", tokenizer=tokenizer, vocab_size=2048, seq_len=128, cache_dir=demo_cache)
    assert prepare(corpus).tokens > 500_000 and len(list(corpus.validation(8))) > 8
    assert "def " in "".join(sample.text for sample in describe(corpus.stream(16), tokenizer))

    tokenizer.save_pretrained(tmp_path / "saved")
    saved = load_tokenizer(str(tmp_path / "saved"))
    assert prepare(open_corpus("demo", tokenizer=saved, cache_dir=demo_cache)).converted == 0


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    for config in ("{}", '{"model_type": "gpt2"}', '{"model_type": "llama"}'):
        (tmp_path / "config.json").write_text(config)
        with pytest.raises(UserError, match=r"Set data\.tokenizer"):
            load_tokenizer(str(tmp_path))
