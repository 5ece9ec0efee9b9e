"""Each reply is trained whole, through its end token, after the prompt that it gets at inference."""

import re

import pytest

from hydratron.errors import UserError
from tests.chat.chats import chat, letter_tokenizer, read_chats, write_chats
from tests.support import ROOT

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"
FORGETS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
THOUGHT = "<think>why</think>a"


def keyed(messages):
    return [m | {"reasoning_content": "why"} if m["role"] == "assistant" else m for m in messages]


def trained(tokenizer, messages, folder):
    """Each text, with its replies in brackets."""
    texts = []
    for ids, replies in read_chats(write_chats(folder / "a.jsonl", [messages]), tokenizer):
        text, at = tokenizer.decode(ids), None
        for reply in reversed(replies):
            at = text.rindex(reply, 0, at)
            text = f"{text[:at]}«{reply}»{text[at + len(reply) :]}"
        texts.append(text)
    return texts


CASES = {
    "reasoning that the template drops": (
        FORGETS + ASK,
        chat("q", THOUGHT, "r", "b"),
        [
            f"<user>q<end><assistant>«{THOUGHT}<end>»",
            "<user>q<end><assistant>a<end><user>r<end><assistant>«b<end>»",
        ],
    ),
    "a prompt that opens the reasoning": (
        FORGETS + ASK.replace(">", "><think>\n"),
        chat("q", THOUGHT),
        ["<user>q<end><assistant><think>\n«why</think>a<end>»"],
    ),
    "the same, and no reasoning": (
        FORGETS + ASK.replace(">", "><think>"),
        chat("q", "a"),
        ["<user>q<end><assistant><think>«</think>a<end>»"],
    ),
    "a prompt that closes it unless asked": (
        FORGETS + ASK.replace(">", "><think>{{ '' if enable_thinking else '</think>' }}"),
        chat("q", THOUGHT, "r", "b"),
        [
            "<user>q<end><assistant><think>«why</think>a<end>»",
            "<user>q<end><assistant>a<end><user>r<end><assistant><think></think>«b<end>»",
        ],
    ),
    "a key that the template does not know": (
        TURNS + ASK,
        keyed(chat("q", "a")),
        ["<user>q<end><assistant>«<think>\nwhy\n</think>\n\na<end>»"],
    ),
    "a key that it knows by another name": (
        TURNS.replace("{{ m.content", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content") + ASK,
        keyed(chat("q", "a", "r", "b")),
        ["<user>q<end><assistant>«(why)a<end>»<user>r<end><assistant>«(why)b<end>»"],
    ),
    "a system prompt that joins the last message": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[{{ messages[0].content "
        "if loop.last and messages[0].role == 'system' }}{{ m.content }}]{% else %}{{ m.content }}<end>"
        "{% endif %}{% endfor %}",
        chat("q", "a", "r", "b", system="S"),
        ["[Sq]«a<end>»", "[q]a<end>[Sr]«b<end>»"],
    ),
    "another end for earlier replies, which also ends the system prompt": (
        "<system>S<end>"
        + TURNS.replace("<end>", "{{ '<text>' if loop.last and m.role != 'user' else '<end>' }}")
        + ASK,
        chat("q", "a", "r", "b"),
        ["<system>S<end><user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<text>»"],
    ),
    "the next role's tag as the end": (
        TURNS.replace("<end>", "") + ASK,
        chat("q", "a", "r", "b"),
        ["<user>q<assistant>«a<user>»r<assistant>«b<user>»"],
    ),
    "two tokens as the end": (
        TURNS.replace("<end>", "<text><end>") + ASK,
        chat("q", "a"),
        ["<user>q<text><end><assistant>«a<text><end>»"],
    ),
    "an opening reply": (
        TURNS + ASK,
        chat("", "hello", "q", "b")[1:],
        ["<assistant>«hello<end>»<user>q<end><assistant>«b<end>»"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_trained(name, tmp_path):
    template, messages, expected = CASES[name]
    assert trained(letter_tokenizer(template), messages, tmp_path) == expected


def test_two_reasonings_in_one_reply_are_refused(tmp_path):
    with pytest.raises(UserError, match="one reasoning in `reasoning_content` and another"):
        trained(letter_tokenizer(), keyed(chat("q", "<think>because</think>a")), tmp_path)


PUBLISHED = sorted(ROOT.parent.glob("shared/data/templates/*.jinja"))
SPECIAL = r"<\|\w+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|<seed:[be]os>|\[\|\w+\|\]|\[/?INST\]"  # noqa: RUF001
NEEDS_TOOLS = (
    "Hermes-3-Llama-3.1-8B-tool_use"  # which `apply_chat_template` cannot render without them either
)
CONVERSATIONS = [
    chat("Q1", "A1", "Q2", "A2"),
    chat("Q1", "A1", "Q2", "A2", system="Be brief"),
    chat("Q1", "<think>why</think>A1", "Q2", "<think>\nwhy\n</think>\n\nA2"),
    keyed(chat("Q1", "A1", "Q2", "A2")),
]


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template(path, tmp_path):
    tokenizer = letter_tokenizer(source := path.read_text("utf-8"))
    special = sorted({*re.findall(SPECIAL, source), "<|user|>", "<|assistant|>"})
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": special})
    tokenizer.add_tokens(sorted(set(source) - set(tokenizer.get_vocab())))
    for messages in CONVERSATIONS:
        refuses_system = messages[0]["role"] == "system" and "System role not supported" in source
        if refuses_system or NEEDS_TOOLS in path.stem:
            with pytest.raises(UserError, match="the chat template fails with"):
                trained(tokenizer, messages, tmp_path)
            continue
        found = [
            (re.sub("[«»]", "", text[: reply.start()]), reply[1])
            for text in trained(tokenizer, messages, tmp_path)
            for reply in re.finditer("«(.*?)»", text, re.DOTALL)
        ]
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        for number, (prompt, reply) in zip(turns, found, strict=True):
            thinks = "why" in str(messages[number])
            asked = {"add_generation_prompt": True, "tokenize": False}
            modes = [{}, {"enable_thinking": True, "thinking": True}][: 1 + thinks]
            assert prompt in [
                tokenizer.apply_chat_template(messages[:number], **asked, **mode) for mode in modes
            ]
            assert ("Be brief" in prompt) == (messages[0]["role"] == "system")
            assert re.search(("why.*" if thinks else "") + messages[number]["content"][-2:], reply, re.DOTALL)
            assert reply.endswith(tuple([*special, "<text>"]))
            turn = prompt.rpartition(messages[number - 1]["content"])[2] + reply
            assert turn.count("<think>") <= turn.count("</think>") <= 1
