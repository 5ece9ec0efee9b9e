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
        *(
            ([*FULL[:2], FULL[2] | {key: no}, FULL[3] | {key: no}, FULL[4] | {key: not no}], FULL, "e")
            for key, no in [("loss", False), ("train", False), ("loss_weight", 0.0), ("masked", True)]
        ),
        ({"Instruction": "c", "Input ": "d", "OUTPUT": "e"}, chat("c\n\nd", "e"), "e"),
        (
            {"instruction": "c", "context": "d", "output": "e", "category": "a b c d e f"},
            chat("c\n\nd", "e"),
            "e",
        ),
        ({"instruction": "a", "output": "b", "text": "Below is a task: a Answer: b"}, chat("a", "b"), "b"),
        ({"prompt": "a", "completion": "b", "label": True, "system_prompt": "s"}, FULL[:3], "b"),
        ({"messages": FULL, "prompt": "a", "label": "maths", "note": "any prose at all in here"}, FULL, "be"),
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
        ({"prompt": "q", "completion": "BAD", "label": False}, "`label: False` marks a reply"),
        ({"messages": FULL, "kto_tag": "false"}, "`kto_tag: false` marks a reply"),
        ({"messages": FULL, "weight": 0.5}, "cannot be honoured for a whole record"),
        ({"messages": FULL, "chosen": FULL, "rejected": FULL}, "`chosen` marks a preference pair"),
        ({"instruction": "a", "output": "b", "rejected_response": "c"}, "`rejected_response` marks"),
        ([FULL[1], FULL[2] | {"loss": False}], "no assistant reply"),
        ([FULL[1] | {"loss": True}, FULL[2]], "asks to train on a user message"),
        ([FULL[1], FULL[2] | {"train_detail": [{"begin_offset": 0}]}], "`train_detail`"),
        (chat("a", [{"type": "text", "text": "b", "train": False}]), "a part of a message has `train`"),
        (
            {"prompt": "a", "completion": "b", "context": "c"},
            r"`context` holds text.*ignore_keys=\[context\]",
        ),
        ({"messages": FULL, "documents": [{"text": "x"}]}, "`documents` holds text"),
        ({"instruction": "a", "output": "b", "article": "one two three four five"}, "`article` holds text"),
        ({"instruction": "a", "output": "b", "input": "c", "Input": "d"}, "`Input` holds text"),
        (chat([{"type": "image_url"}], "b"), "only content parts of the type 'text'"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, cause, letters, tmp_path):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{cause}"):
        read(tmp_path, letters, FULL, record)


def test_a_key_that_the_user_names_is_left_out(letters, tmp_path):
    record = {"messages": [FULL[1] | {"loss": True}, FULL[2]], "label": 0, "context": "c"}
    expected = read(tmp_path, letters, chat("a", "b"))
    assert read(tmp_path, letters, record, ignore_keys=("label", "context", "loss")) == expected
