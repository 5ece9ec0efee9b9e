"""Everything at once: a drawn model, corpus, optimizer, layouts and interruptions, against one plain process.

HYDRATRON_DRAWS=0:100 runs a longer series.
"""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch

from hydratron.config.layout import possible_layouts
from hydratron.config.schema import ModelConfig
from hydratron.engine import releases
from hydratron.model.description import describe
from tests.support import FAMILIES, SEQ_LEN, VOCAB, assert_same_numbers, exported, gradient_descent, train

STEPS, BATCH = 5, 12
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
# A large epsilon, because Adam blows the rounding noise of a zero gradient up to a full step.
OPTIMIZERS = [
    gradient_descent(0.1),
    *([f"optim={name}", "optim.lr=0.003", "optim.eps=1e-3"] for name in ("adamw", "muon")),
]


@pytest.fixture(scope="module")
def corpora(corpus, tmp_path_factory):
    """For each kind: its overrides, and whether it is text."""
    folder, rng = tmp_path_factory.mktemp("corpora"), random.Random(0)

    def words(most):
        return " ".join(
            rng.choices(["self", "return", "the", "of", "import", "value"], k=rng.randint(1, most))
        )

    for number in range(3):
        np.save(folder / f"{number}.npy", np.array(rng.choices(range(VOCAB), k=rng.randint(200, 500))))
        (folder / f"{number}.jsonl").write_text("\n".join(json.dumps({"text": words(30)}) for _ in range(15)))
    (folder / "chats.json").write_text(
        json.dumps([{"prompt": words(3), "completion": words(6)} for _ in range(90)])
    )
    (folder / "template.jinja").write_text(TEMPLATE)
    text, tokens, chat = (f"{folder}/*.jsonl", f"{folder}/*.npy", f"{folder}/chats.json")
    template = f"data.chat_template={folder}/template.jinja"
    blend = {"a": ("tokens", tokens, 1), "b": ("text", text, 2), "c": ("chat", chat, 0.5)}
    sources = [
        f"+data.sources.{name}={{kind: {kind}, path: '{path}', weight: {weight}, val_fraction: 0.1}}"
        for name, (kind, path, weight) in blend.items()
    ]
    held_out = "data.val_fraction=0.1"
    return [
        (corpus.overrides, False),
        (["data=tokens", f"data.path='{tokens}'", held_out], False),
        (["data=text", f"data.path='{text}'", held_out], True),
        (["data=text", f"data.path='{text}'", held_out, "data.isolate_documents=true"], True),
        (["data=chat", f"data.path={chat}", held_out, template], True),
        (["data=blend", *sources, template], True),
    ]


def draw_layout(rng, shape):
    layouts = possible_layouts(rng.choice([1, 2, 2, 2, 3, 4, 4]), shape, BATCH, SEQ_LEN)
    layout = rng.choice([each for each in layouts if each.pp == 1 or releases.has_pipeline_layouts()])
    flags = [f"distributed.zero={rng.random() < 0.5 and releases.has_plain_zero()}"]
    flags += [f"{key}={rng.random() < 0.5}" for key in ("distributed.overlap", "trainer.recompute")]
    if layout.tp > 1 and not shape.experts:
        flags.append(f"distributed.sequence_parallel={rng.random() < 0.5}")
    micro_batch = rng.choice(layout.micro_batches(BATCH))
    return [
        f"distributed.nproc={layout.world}",
        *layout.overrides().split(),
        *flags,
        f"trainer.micro_batch={micro_batch}",
    ]


@pytest.mark.parametrize("draw", range(*map(int, os.environ.get("HYDRATRON_DRAWS", "0:4").split(":"))))
def test_an_interrupted_run_on_changing_layouts_equals_one_process(draw, corpora, hf_folder, tmp_path):
    rng = random.Random(draw)
    source, (data, is_text) = hf_folder(rng.choice(list(FAMILIES))), rng.choice(corpora)
    run = ["model=hf", f"model.path={source}", *data, f"data.seq_len={SEQ_LEN}", *rng.choice(OPTIMIZERS)]
    if is_text:
        run += ["model.pretrained=false", "model.vocab_size=2050", "data.tokenizer=demo"]
        run.append("+model.config.initializer_range=0.2")
    run += [f"seed={draw}", f"trainer.steps={STEPS}", f"trainer.global_batch={BATCH}", "trainer.eval_every=2"]
    expected = train(tmp_path / "whole", *run)

    shape, checkpoints = describe(ModelConfig(), source).shape, tmp_path / "run/checkpoints"
    for stop in [*sorted(rng.sample(range(1, STEPS), rng.randint(1, 2))), STEPS]:
        layout = draw_layout(rng, shape)
        print("until step", stop, *run, *layout)
        rows = train(tmp_path / "run", *run, *layout, f"trainer.stop_at={stop}", "checkpoint.every=1")
        if 1 < stop < STEPS and rng.random() < 0.5:  # as if killed before this checkpoint was complete
            newest = checkpoints / f"step_{stop:08d}"
            shutil.move(newest, newest.with_suffix(".partial"))
    assert_same_numbers(rows, expected, tolerance=1e-4)
    torch.testing.assert_close(exported(tmp_path / "run"), exported(tmp_path / "whole"), rtol=0, atol=2e-5)
