import json

import pyarrow
import pyarrow.parquet
import pytest

from hydratron.errors import UserError
from tests.chat.chats import by_hand, chat, read_chats

FULL = chat("a", "b", "c\n\nd", "e", system="s")
SHARE_GPT = [
    {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in FULL[1:]
]
PARTS = [m | {"content": [{"type": "text", "text": letter} for letter in m["content"]]} for m in FULL]


def read(tmp_path, tokenizer, *records, **options):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return read_chats(path, tokenizer, **options)


@pytest.mark.parametrize(
    ("record", "messages", "replies"),
    [
        ({"messages": FULL, "id": 3, "tools": []}, FULL, "be"),
        (FULL, FULL, "be"),
        ({"messages": PARTS}, FULL, "be"),
        ({"messages": [*FULL[:2], FULL[2] | {"weight": 0}, *FULL[3:]]}, FULL, "e"),
        ({"conversations": SHARE_GPT, "system": "s"}, FULL, "be"),
        (
            {"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]], "system": "s"},
            FULL,
            "be",
        ),
        ({"instruction": "a", "input": "", "output": "b"}, chat("a", "b"), "b"),
        ({"prompt": "a", "completion": "b"}, chat("a", "b"), "b"),
        ({"prompt": FULL[:-1], "completion": FULL[-1:]}, FULL, "e"),
    ],
)
def test_each_shape_of_record(record, messages, replies, letters, tmp_path):
    expected = list(by_hand(letters, messages)[0]), [reply + "<end>" for reply in replies]
    assert read(tmp_path, letters, record) == [expected]


def test_each_container_and_a_named_field(letters, tmp_path):
    records = [{"messages": FULL}, {"messages": [m | {"name": "x"} for m in chat("a", "b")]}] * 2
    expected = read(tmp_path, letters, *records)
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), "utf-8-sig", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read_chats(tmp_path / "a.json", letters) == read_chats(tmp_path / "a.parquet", letters) == expected
    assert read(tmp_path, letters, {"chosen": FULL, "messages": []}, field="chosen") == expected[:1]


def test_a_file_of_several_chunks(letters, tmp_path):
    chats = [chat("q" * 900, str(number)) for number in range(300)]
    assert [replies for _, replies in read(tmp_path, letters, *chats)] == [[f"{n}<end>"] for n in range(300)]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("hello", "must be an object"),
        ({"text": "hello"}, r"expected `messages`.*\['text'\]"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": []}, "no assistant reply"),
        (chat("a"), "no assistant reply"),
        (chat("a", None), "`content` must be text"),
        (chat("a", "\ud83d"), "not valid UTF-8"),
        ({"instruction": "a", "output": 4}, "`output` must be text"),
        ([{"role": "narrator", "content": "a"}], "role 'narrator'"),
        ([{"content": "a"}], "role None"),
        ([FULL[2] | {"weight": 0.5}], "must be 0 or 1"),
        ([*FULL, {"role": "tool", "content": "a"}], "tool use is not supported"),
        ([{"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}], "`tool_calls`"),
        ({"messages": FULL, "tools": [{"type": "function"}]}, "`tools`"),
        (chat([{"type": "image_url"}], "b"), "only content parts of the type 'text'"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, cause, letters, tmp_path):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{cause}"):
        read(tmp_path, letters, FULL, record)
