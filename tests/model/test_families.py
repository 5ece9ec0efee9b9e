"""Every family against transformers, through import, one step of gradient descent, and export."""

import json
import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from hydratron.checkpoint.export import export
from hydratron.checkpoint.model_files import saved_model
from hydratron.config.layout import possible_layouts
from hydratron.config.schema import ModelConfig
from hydratron.engine import releases
from hydratron.model import description
from hydratron.model.layers.mlp import ACTIVATIONS
from hydratron.run.folder import find_checkpoint
from tests.support import (
    FAMILIES,
    SEQ_LEN,
    VOCAB,
    awkward_model,
    gradient_descent,
    layout,
    reference_loss,
    train,
)


def one_step(run_dir, source, corpus, *overrides):
    whole_corpus = ["trainer.steps=1", f"trainer.global_batch={len(corpus.train)}"]
    model = ["model=hf", f"model.path={source}", *corpus.overrides]
    (row,) = train(run_dir, *model, *whole_corpus, *gradient_descent(1), *overrides)
    return row


def assert_follows(model, row, run_dir, corpus, extra_loss=0.0):
    """The loss, each parameter's gradient, and the export's validation loss."""
    loss = reference_loss(model, corpus.train)
    (loss + extra_loss).backward()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).double().norm()
    assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert row["train/grad_norm"] == pytest.approx(norm.item(), rel=2e-5)

    export(run_dir, run_dir / "out")
    stepped, report = AutoModelForCausalLM.from_pretrained(
        run_dir / "out", output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    assert not any(report.values())
    for (key, before), after in zip(model.named_parameters(), stepped.parameters(), strict=True):
        error = (before - after - before.grad).abs().max()
        assert error <= 1e-4 * before.grad.abs().max() + 3e-7, key  # the weights' own rounding
    assert row["val/loss"] == pytest.approx(reference_loss(stepped, corpus.validation).item(), rel=1e-5)
    assert row["val/tokens"] == sum(len(each) - 1 for each in corpus.validation)


@pytest.mark.parametrize("ranks", ["nproc=1", "nproc=2 tp=2"])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_match_transformers(name, ranks, hf_folder, corpus, tmp_path):
    row = one_step(tmp_path, hf_folder(name), corpus, *layout(ranks))
    assert_follows(awkward_model(name), row, tmp_path, corpus)


def draw_rope(rng):
    kind = rng.choice(["default", "linear", "llama3", "yarn"])
    rope = {"rope_type": kind, "rope_theta": rng.choice([2.0, 50.0, 1e6])}
    if kind != "default":
        rope["factor"] = rng.choice([1.0, 2.5, 16.0])
    if kind in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = rng.choice([4, 16])
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": rng.choice([2.0, 4.0])}
    if kind == "yarn":
        rope |= rng.choice([{}, {"attention_factor": 0.7}, {"beta_fast": 4.0, "truncate": False}])
    return rope


def draw_model(rng, model_type):
    """Each size is as likely to be its smallest as anything else."""
    pick = rng.choice
    kv_heads, layers, window = pick([1, 1, 2, 3]), pick([1, 2, 3]), pick([1, 2, 7, SEQ_LEN - 1, SEQ_LEN, 99])
    heads, activation = kv_heads * pick([1, 2, 3, 4]), pick(ACTIVATIONS)
    fields = {"vocab_size": pick([VOCAB, 320, 513]), "tie_word_embeddings": pick([True, False])}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": pick([None, 0, 131, -1])}
    if model_type == "gpt2":
        fields |= {"n_embd": heads * pick([3, 4, 7]), "n_head": heads, "n_layer": layers}
        fields |= {"n_inner": pick([None, 1, 10]), "n_positions": pick([SEQ_LEN, 40])}
        return fields | {"activation_function": activation, "layer_norm_epsilon": pick([1e-5, 0.1])}
    fields |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    fields |= {"hidden_size": heads * pick([4, 6]), "intermediate_size": pick([1, 6, 17, 48])}
    fields |= {"hidden_act": activation, "rms_norm_eps": pick([1e-6, 0.1]), "rope_parameters": draw_rope(rng)}
    fields |= {"max_position_embeddings": pick([20, 64])}
    if model_type in ("qwen3", "ministral") or pick([True, False]):
        # A norm over two values amplifies rounding beyond the tolerance, in transformers too.
        fields["head_dim"] = pick([6 if "qwen3" in model_type else 2, 4, 10])
    elif model_type == "mixtral" and fields["rope_parameters"]["rope_type"] == "yarn":
        fields["head_dim"] = fields["hidden_size"] // heads  # without which transformers cannot build it
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        fields["attention_bias"] = pick([True, False])
    if model_type == "llama":
        return fields | {"mlp_bias": pick([True, False])}
    fields["sliding_window"] = window if model_type == "ministral" else pick([None, window])
    if model_type.startswith("qwen"):
        fields["use_sliding_window"] = pick([True, True, False])
    if model_type in ("qwen2", "qwen3"):
        fields["max_window_layers"] = pick([0, 1, layers])
    if model_type == "ministral":
        fields["layer_types"] = rng.choices(["full_attention", "sliding_attention"], k=layers)
    if model_type in ("mixtral", "qwen3_moe"):
        experts = pick([1, 2, 3, 4])
        fields |= {"num_local_experts": experts, "num_experts_per_tok": pick([1, experts, -(-experts // 2)])}
    if model_type == "qwen3_moe":
        fields |= {"moe_intermediate_size": pick([1, 8, 9]), "norm_topk_prob": pick([True, False])}
    return fields


MODEL_TYPES = sorted({model_type for model_type, _ in FAMILIES.values()})


@pytest.mark.parametrize("draw", range(*map(int, os.environ.get("HYDRATRON_SHAPES", "0:24").split(":"))))
def test_a_drawn_shape_matches_transformers(draw, corpus, tmp_path):
    rng, model_type = random.Random(draw), MODEL_TYPES[draw % len(MODEL_TYPES)]
    model = awkward_model((model_type, fields := draw_model(rng, model_type)))
    model.save_pretrained(tmp_path / "model")
    shape = description.describe(ModelConfig(), tmp_path / "model").shape
    layouts = possible_layouts(rng.choice([1, 1, 2, 3]), shape, len(corpus.train), SEQ_LEN)
    ranks = rng.choice([each for each in layouts if each.pp == 1 or releases.has_pipeline_layouts()])
    zero = f"distributed.zero={rng.random() < 0.5 and releases.has_plain_zero()}"
    settings = [f"distributed.nproc={ranks.world}", *ranks.overrides().split(), zero]
    print(model_type, fields, settings)
    row = one_step(tmp_path / "run", tmp_path / "model", corpus, *settings)
    assert_follows(model, row, tmp_path / "run", corpus)
    asked = description.describe(ModelConfig(), tmp_path / "model")
    assert saved_model(find_checkpoint(tmp_path / "run")).identity() == asked.identity()  # so it could resume


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_one_key_value_head_serves_several_queries(model_type, corpus, tmp_path):
    model = awkward_model((model_type, FAMILIES[model_type][1] | {"num_key_value_heads": 1}))
    model.save_pretrained(tmp_path / "model")
    assert_follows(model, one_step(tmp_path / "run", tmp_path / "model", corpus), tmp_path / "run", corpus)


def test_a_mistral_with_layer_types_is_what_transformers_loads(hf_folder, corpus, tmp_path):
    awkward_model("mistral").save_pretrained(folder := tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    fields["layer_types"] = ["full_attention", "sliding_attention"]
    (folder / "config.json").write_text(json.dumps(fields))
    row = one_step(tmp_path / "run", folder, corpus)
    assert_follows(AutoModelForCausalLM.from_pretrained(folder), row, tmp_path / "run", corpus)


@pytest.mark.parametrize(("name", "ranks"), [("mixtral", "nproc=1"), ("qwen3_moe", "nproc=2 tp=2 ep=2")])
def test_the_balancing_loss_is_transformers_for_each_row_and_layer(name, ranks, hf_folder, corpus, tmp_path):
    row = one_step(tmp_path, hf_folder(name), corpus, "model.aux_loss=3", *layout(ranks))
    model, balance = awkward_model(name), 0.0
    for ids in corpus.train:
        padded = torch.tensor([ids + [0] * (SEQ_LEN - len(ids))])
        layers = model(padded, output_router_logits=True).router_logits
        losses = [load_balancing_loss_func((logits,), 4, 2) for logits in layers]
        balance += sum(losses) / len(layers) * (len(ids) - 1)
    balance /= sum(len(ids) - 1 for ids in corpus.train)
    assert row["train/aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert_follows(model, row, tmp_path, corpus, extra_loss=3 * balance)


# transformers looks for these in any config: to check it, to fold them into rope_parameters, or to find the
# parts of a multimodal model. A new name here needs a look at what it does.
LOOKED_FOR = set(
    """decoder generator text_config vision_aspect_ratio vision_feature_layer vision_feature_select_strategy
    gradient_checkpointing output_cross_attentions quantization_config layer_types mlp_layer_types
    mtp_layer_types num_heads head_dim rope_parameters rope_theta partial_rotary_factor
    original_max_position_embeddings""".split()  # noqa: SIM905
)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_field_that_transformers_asks_a_config_for_is_accounted_for(name, monkeypatch):
    """A field that a config class does not declare takes effect if the model looks for it all the same."""
    model, missed = awkward_model(name), set()

    def note(config, field):
        missed.add(field)
        raise AttributeError(field)

    monkeypatch.setattr(type(model.config), "__getattr__", note, raising=False)
    rebuilt = type(model)(AutoConfig.for_model(FAMILIES[name][0], **FAMILIES[name][1]))
    rebuilt(ids := torch.tensor([[1, 2, 3]]), labels=ids, use_cache=False)
    known = (
        description.family_of(FAMILIES[name][0]).fields | description.UNDECLARED_FIELDS.keys() | LOOKED_FOR
    )
    assert "is_causal" in missed
    assert {field for field in missed if not field.startswith("_")} - known == set()
