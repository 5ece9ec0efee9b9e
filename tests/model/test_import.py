"""Reading transformers models: folders as they are really saved, bad ones, and real models."""

import json
import pickle
import pydoc_data.topics
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hydratron.errors import UserError
from tests.support import awkward_model, exported, layout, reference_loss, train


def evaluate(run_dir, folder, corpus, *overrides):
    (row,) = train(
        run_dir, "model=hf", f"model.path={folder}", *corpus.overrides, "trainer.steps=0", *overrides
    )
    assert row["step"] == 0
    return row["val/loss"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def test_sharded_files_and_a_config_saved_on_windows(corpus, tmp_path):
    model = awkward_model("llama")
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    expected = reference_loss(model, corpus.validation).item()
    assert evaluate(tmp_path / "run", tmp_path / "model", corpus) == pytest.approx(expected, rel=1e-5)


DOWN = "model.layers.1.mlp.down_proj.weight"
BAD_FOLDERS = {
    "does not know model_type='own'.*model_type=llama": lambda f: edit_config(
        f, model_type="own", auto_map={"a": "b.C"}
    ),
    "is quantized": lambda f: edit_config(f, quantization_config={"bits": 4}),
    "rope_type='dynamic'.*model.backend=transformers": lambda f: edit_config(
        f, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    ),
    "activation 'mish'": lambda f: edit_config(f, hidden_act="mish"),
    "config is not valid.*hidden_size": lambda f: edit_config(f, hidden_size="wide"),
    "is_causal=False is not supported": lambda f: edit_config(f, is_causal=False),
    "per_layer_config=.* is not supported": lambda f: edit_config(f, per_layer_config={"0": {"head_dim": 2}}),
    "pad_token_id=257 is outside": lambda f: edit_config(f, pad_token_id=257),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("[" * 10**6 + "]" * 10**6),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "has no model.safetensors": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "model.safetensors cannot be read": lambda f: (f / "model.safetensors").open("r+b").truncate(9000),
    f"missing: {DOWN}": lambda f: edit_weights(f, lambda w: w.pop(DOWN)),
    "unexpected: score.weight": lambda f: edit_weights(
        f, lambda w: w.update({"score.weight": torch.ones(1)})
    ),
    f"{DOWN} has the shape": lambda f: edit_weights(f, lambda w: w.update({DOWN: torch.ones(32, 40)})),
    "holds a different lm_head.weight": lambda f: edit_config(f, tie_word_embeddings=True),
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", BAD_FOLDERS)
def test_a_bad_folder_is_refused(message, hf_folder, corpus, tmp_path):
    BAD_FOLDERS[message](folder := shutil.copytree(hf_folder("llama"), tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        evaluate(tmp_path / "run", folder, corpus)
    assert not any((tmp_path / "run").iterdir())


@pytest.mark.parametrize(
    ("name", "field"),
    [("gpt2", {"scale_attn_by_inverse_layer_idx": True}), ("gemma3", {"use_bidirectional_attention": True})],
)
def test_a_field_that_is_not_honoured_is_refused(name, field, hf_folder, corpus, tmp_path):
    edit_config(folder := shutil.copytree(hf_folder(name), tmp_path / "model"), **field)
    with pytest.raises(UserError, match=f"field {next(iter(field))}=.* is not supported"):
        evaluate(tmp_path / "run", folder, corpus)


def test_text_needs_a_tokenizer(hf_folder, tmp_path):
    with pytest.raises(UserError, match=r"has none; set data\.tokenizer"):
        train(tmp_path, "model=hf", f"model.path={hf_folder('llama')}")


@pytest.mark.parametrize("ranks", ["nproc=1", "nproc=4 tp=2 zero=true"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bf16_step_at_rate_zero_exports_the_original(dtype, ranks, corpus, tmp_path):
    awkward_model("llama").to(dtype).save_pretrained(tmp_path / "model")
    settings = ["trainer.precision=bf16", "optim.lr=0", "trainer.steps=1", *layout(ranks)]
    train(tmp_path / "run", "model=hf", f"model.path={tmp_path / 'model'}", *corpus.overrides, *settings)
    original = load_file(tmp_path / "model" / "model.safetensors")
    torch.testing.assert_close(exported(tmp_path / "run"), original, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_real_model_gives_transformers_validation_loss(name, tmp_path):
    ids = AutoTokenizer.from_pretrained(name)(pydoc_data.topics.topics["execmodel"])["input_ids"]
    rows = [ids[start : start + 256] for start in range(0, 1024, 256)]
    for file in "train.pkl", "val.pkl":
        (tmp_path / file).write_bytes(pickle.dumps(rows))
    (tmp_path / "meta.json").write_text('["train.pkl", "val.pkl"]')
    data = ["data=falcon", f"data.path={tmp_path / 'meta.json'}", "trainer.global_batch=4"]
    (row,) = train(tmp_path / "run", "model=hf", f"model.path={name}", *data, "trainer.steps=0")
    with torch.no_grad():
        expected = reference_loss(
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), rows
        ).item()
    assert expected < 4.5
    assert row["val/loss"] == pytest.approx(expected, rel=1e-5)
