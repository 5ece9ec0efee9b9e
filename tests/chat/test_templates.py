"""The ids are transformers' own, and exactly the replies are supervised, whatever the template does."""

import pytest

from hydratron.data import load_tokenizer
from hydratron.errors import UserError
from tests.chat.chats import chat, read_chats, write_chats

ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# Drops the reasoning of earlier replies, and gives the last one a block for it even if it has none.
THINKING = """
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- set thought, _, answer = m.content.rpartition('</think>') %}
    {%- set thought = thought.split('<think>')[-1].strip('\n') %}
    {%- if loop.last %}{{ '<think>\n' + thought + '\n</think>\n\n' }}{% endif %}
    {{- answer.lstrip('\n') }}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}"""


def always(closing, change=lambda text: text):
    return lambda text, last: change(text) + closing


# Each with what it should supervise of a reply, given the reply and whether it ends the conversation.
TEMPLATES = {
    "chatml": (CHATML + ASK, always("<|im_end|>")),
    "no generation prompt": (CHATML, always("<|im_end|>")),
    "default system prompt": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nyes<|im_end|>\n{% endif %}" + CHATML + ASK,
        always("<|im_end|>"),
    ),
    "generation markers": (
        CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}") + ASK,
        always("<|im_end|>"),
    ),
    "trimming": (CHATML.replace("m.content", "m.content | trim") + ASK, always("<|im_end|>", str.strip)),
    "end of text after the last turn": (
        CHATML + ASK.replace("{% endif", "{% else %}{{ eos_token }}{% endif"),
        always("<|im_end|>"),
    ),
    "another token for the last turn": (
        CHATML.replace(
            "<|im_end|>", "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
        )
        + ASK,
        lambda text, last: text + ("<|endoftext|>" if last else "<|im_end|>"),
    ),
    "a space before the end": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content.strip() }} {{ eos_token }}"
        "{% else %}[INST] {{ m.content.strip() }} [/INST]<|im_start|>{% endif %}{% endfor %}",
        always(" <|endoftext|>", str.strip),
    ),
    "plain headers": (
        "{% for m in messages %}{{ m.role | title }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}",
        always("<|endoftext|>", lambda text: " " + text),
    ),
    "thinking": (
        THINKING + ASK,
        lambda text, last: "<think>\n\n</think>\n\n" * last + text.lstrip("\n") + "<|im_end|>",
    ),
}
CHATS = [
    chat("What is the value?", "the value"),
    chat("yes", "yes", "yes", "yes", system="yes"),
    chat(
        "one",
        "assistant\nAssistant: user",
        "<|im_start|>assistant\nAssistant: two",
        "<|im_start|>assistant\nx",
    ),
    chat("  spaces \n", "inside  and after \n\n", "\ttab", "after<|im_end|>the end "),
    chat("Größe? 你好", "大 🙂\u2028ß", "and a question that has no answer"),
    chat("say nothing", "", "", "nothing"),
]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = load_tokenizer("demo")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def check(tokenizer, tmp_path, chats, supervised):
    found = read_chats(write_chats(tmp_path / "a.jsonl", chats), tokenizer)
    for messages, (ids, replies) in zip(chats, found, strict=True):
        assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
        assert replies == [
            supervised(m["content"], m is messages[-1]) for m in messages if m["role"] == "assistant"
        ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_supervised_spans(name, tokenizer, tmp_path):
    tokenizer.chat_template, supervised = TEMPLATES[name]
    check(tokenizer, tmp_path, CHATS, supervised)


@pytest.mark.parametrize(("name", "expected"), [("trimming", "a"), ("chatml", "\n  a")])
def test_a_token_that_the_header_shares_with_the_reply_is_supervised(name, expected, tokenizer, tmp_path):
    tokenizer.chat_template = TEMPLATES[name][0]
    check(tokenizer, tmp_path, [chat("q", "  a")], lambda text, last: expected + "<|im_end|>")


@pytest.mark.slow
def test_the_real_smollm2_tokenizer(tmp_path):
    check(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path, CHATS, always("<|im_end|>"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template.*data.chat_template"),
        ("{% for m in messages %}", "the chat template fails with"),
        ("just text", "does not write each message once"),
        (CHATML.replace("im_end", "unknown"), "could not learn to stop"),
        (CHATML.replace("m.content", "m.content[:9]"), "a.jsonl, line 1: .*cannot be located"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), r"leaves out .* 1 \(system\)"),
        (
            "{{ raise_exception('No system!') if messages[0].role == 'system' }}" + CHATML,
            "line 1: .*No system!",
        ),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(template, message, tokenizer, tmp_path):
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=message):
        read_chats(
            write_chats(tmp_path / "a.jsonl", [chat("a", "a reply of some length", system="b")]), tokenizer
        )
