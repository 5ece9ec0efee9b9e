"""Teach the real SmolLM2-135M-Instruct a made-up task, and ask transformers."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hydratron.checkpoint.export import export
from tests.support import train

WORDS = "apple river stone cloud tiger piano garden window candle bridge rocket forest button mirror pencil"


def question(word):
    return {"role": "user", "content": f"Zorp {word}"}


@pytest.mark.slow
def test_the_exported_model_answers_in_the_new_way_and_stops(tmp_path):
    words = random.Random(0).choices(WORDS.split(), k=80)
    system = {"role": "system", "content": "Hi."}  # shorter than the template's own
    chats = [
        [system, question(word), {"role": "assistant", "content": f"<<{word}>> zorped"}] for word in words
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    data = f"data.path={tmp_path / 'chats.jsonl'}", "data.seq_len=128"
    train(
        tmp_path / "run",
        "+experiment=smollm2_chat",
        *data,
        "trainer.steps=10",
        "trainer.global_batch=1",
        "optim.lr=3e-4",
    )
    export(tmp_path / "run", tmp_path / "model")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    ids = tokenizer.apply_chat_template(
        [system, question("castle")], add_generation_prompt=True, return_dict=False
    )
    answer = model.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
    assert tokenizer.decode(answer) == "<<castle>> zorped<|im_end|>"
