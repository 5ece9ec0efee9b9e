"""Packed conversations through the trainer, against transformers on each one alone."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hydratron.checkpoint.export import export
from hydratron.cli.commands import batch
from hydratron.data import IGNORE
from tests.chat.chats import SHORT_TEMPLATE, by_hand, chat, letter_tokenizer, random_chats, write_chats
from tests.support import awkward_model, exported, gradient_descent, hydratron, layout, train

TRAIN, VALIDATION = random_chats(10, longest=6, seed=1), random_chats(5, longest=6, seed=2)
ROWS = 6  # of 40 tokens, that TRAIN fills


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A base model's tokenizer, and a template that the user names."""
    folder = tmp_path_factory.mktemp("chat")
    letter_tokenizer(template=None).save_pretrained(folder / "tokenizer")
    (folder / "template.jinja").write_text(SHORT_TEMPLATE)
    return [
        "data=chat",
        f"data.path={write_chats(folder / 'train.jsonl', TRAIN)}",
        f"data.val_path={write_chats(folder / 'validation.jsonl', VALIDATION)}",
        f"data.tokenizer={folder / 'tokenizer'}",
        f"data.chat_template={folder / 'template.jinja'}",
        "data.seq_len=40",
        f"trainer.global_batch={ROWS}",
    ]


def loss_of_each_alone(model, chats):
    tokenizer, total, count = letter_tokenizer(), 0, 0
    for messages in chats:
        ids, labels = map(torch.tensor, by_hand(tokenizer, messages))
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0], labels, reduction="sum")
        count += (labels != IGNORE).sum()
    return total / count


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, "nproc=1") for name in ("llama", "mistral", "gpt2")),  # the second has a sliding window
        ("llama", "nproc=2 tp=2"),
        ("gpt2", "nproc=2 pp=2"),
        ("mistral", "nproc=2 cp=2"),
        slow("mistral", "nproc=2 tp=2"),
        slow("llama", "nproc=2 pp=2"),
        slow("gpt2", "nproc=2 cp=2"),
        slow("llama", "nproc=2"),
    ],
)
def test_loss_and_gradients_match_transformers(name, ranks, data, hf_folder, tmp_path):
    source = ["model=hf", f"model.path={hf_folder(name)}", *data, "trainer.epochs=1"]
    (row,) = train(tmp_path, *source, *gradient_descent(1), *layout(ranks))

    model = awkward_model(name)
    loss = loss_of_each_alone(model, TRAIN)
    loss.backward()
    assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    stepped = exported(tmp_path)
    for key, before in model.named_parameters():
        error = (before - stepped[key] - before.grad).abs().max()
        assert error <= 1e-4 * before.grad.abs().max() + 2e-7, key  # the weights' own rounding
    model.load_state_dict(stepped, strict=False)
    assert row["val/loss"] == pytest.approx(loss_of_each_alone(model, VALIDATION).item(), rel=1e-5)


def test_changing_a_conversation_leaves_its_neighbours_losses(data, hf_folder, tmp_path):
    """The change follows that conversation's own reply, so only its neighbours in the row could feel it."""
    losses = []
    for ending in ("x", "y", "longer"):
        path = write_chats(
            tmp_path / f"{ending}.jsonl", [chat("a", "b", ending), chat("c", "def"), chat("g", "hi")]
        )
        source = ["model=hf", f"model.path={hf_folder('llama')}", *data, f"data.val_path={path}"]
        losses.append(train(tmp_path / ending, *source, "trainer.steps=0")[0]["val/loss"])
    assert losses[0] == losses[1] == pytest.approx(losses[2], rel=1e-6)


def test_the_export_carries_the_template_and_batch_shows_the_replies(data, hf_folder, tmp_path, capsys):
    train(tmp_path / "run", "model=hf", f"model.path={hf_folder('llama')}", *data, "trainer.epochs=2")
    export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == SHORT_TEMPLATE
    own = json.loads((hf_folder("llama") / "config.json").read_text())["eos_token_id"]
    generation = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert generation.eos_token_id == [tokenizer.convert_tokens_to_ids("<end>"), own]

    capsys.readouterr()
    batch.run(tmp_path / "run", 2, full=False)
    shown = capsys.readouterr().out
    replies = [m["content"] + "<end>" for messages in TRAIN for m in messages if m["role"] == "assistant"]
    assert sorted(re.findall(r"supervised +\d+ +'(.*)'", shown)) == sorted(replies)
    assert sorted(map(int, re.findall(r"train.jsonl, line (\d+)", shown))) == list(range(1, len(TRAIN) + 1))


def test_the_stop_token_outlasts_a_pause_of_the_conversations(data, hf_folder, tmp_path):
    (tmp_path / "text.txt").write_text("abcdef" * 100)
    own = ("data=", "data.path=", "data.val_path=")
    chats = next(each for each in data if each.startswith("data.path=")).removeprefix("data.")
    run = [
        "model=hf",
        f"model.path={hf_folder('llama')}",
        *(each for each in data if not each.startswith(own)),
    ]
    run += ["data=blend", "+data.sources.chats.kind=chat", f"+data.sources.chats.{chats}"]
    run.append(f"+data.sources.text={{kind: text, path: {tmp_path}/text.txt}}")
    stored = []
    for steps in 1, 2:
        train(tmp_path / "run", *run, f"trainer.steps={steps}", f"+data.sources.chats.weight={2 - steps}")
        stored.append(tmp_path / f"run/checkpoints/step_0000000{steps}/hf/generation_config.json")
    first, second = (json.loads(path.read_text())["eos_token_id"] for path in stored)
    assert second == first and letter_tokenizer().convert_tokens_to_ids("<end>") in first


def test_prepare_reports_the_conversations_that_are_too_long(data, tmp_path):
    status, output = hydratron("prepare", *data, "data.seq_len=20", "data.too_long=drop", cwd=tmp_path)
    long = sum(len(by_hand(letter_tokenizer(), messages)[0]) > 20 for messages in TRAIN)
    assert status == 0, output
    assert output.count(f"{long} of {len(TRAIN)} conversations are longer than 20 tokens") == 1
