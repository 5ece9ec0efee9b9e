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
from hydratron.model.families import family_of
from hydratron.model.gpt import Gpt
from hydratron.model.native import UNDECLARED_FIELDS
from hydratron.run.folder import find_checkpoint
from tests.documents import write_documents
from tests.model.drawing import draw_model
from tests.support import (
    FAMILIES,
    SEQ_LEN,
    awkward_model,
    exported,
    gradient_descent,
    layout,
    reference_loss,
    train,
)


def one_step(run_dir, source, corpus, *overrides):
    whole_corpus = ["trainer.steps=1", f"trainer.global_batch={len(corpus.train)}"]
    model = ["model=hf", f"model.path={source}", *corpus.overrides]
    (row,) = train(run_dir, *whole_corpus, *model, *gradient_descent(1), *overrides)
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


@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_match_transformers(name, hf_folder, corpus, tmp_path):
    row = one_step(tmp_path, hf_folder(name), corpus, *layout("nproc=2 tp=2"))
    assert_follows(awkward_model(name), row, tmp_path, corpus)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "gpt2" not in name])
def test_packed_documents_give_what_each_gives_alone(name, hf_folder, tmp_path):
    corpus = write_documents(tmp_path)
    row = one_step(tmp_path / "run", hf_folder(name), corpus)
    assert_follows(awkward_model(name), row, tmp_path / "run", corpus)


MODEL_TYPES = sorted({model_type for model_type, _ in FAMILIES.values()})


@pytest.mark.parametrize("draw", range(*map(int, os.environ.get("HYDRATRON_SHAPES", "0:20").split(":"))))
def test_a_drawn_shape_matches_transformers(draw, corpus, tmp_path):
    rng, model_type = random.Random(draw), MODEL_TYPES[draw % len(MODEL_TYPES)]
    if model_type == "phi3" or rng.random() < 0.3:  # LongRoPE counts a row's padding, unless it is isolated
        corpus = write_documents(
            tmp_path, ([[SEQ_LEN]] * 2 + [[7, 1, 16], [2, 22], [21, 3]] * 3 + [[5, 9]], [[9, 15]])
        )
    model = awkward_model((model_type, fields := draw_model(rng, model_type)))
    model.save_pretrained(tmp_path / "model")
    shape = description.describe(ModelConfig(), tmp_path / "model").shape
    layouts = possible_layouts(rng.choice([1, 1, 2, 2, 3, 4]), shape, 12, SEQ_LEN)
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
    known = family_of(FAMILIES[name][0]).fields | UNDECLARED_FIELDS.keys() | LOOKED_FOR
    assert "is_causal" in missed
    assert {field for field in missed if not field.startswith("_")} - known == set()


def test_the_routers_bias_moves_against_each_experts_load(hf_folder, corpus, tmp_path):
    ranks = layout("nproc=4 tp=2 ep=2 zero=true" if releases.has_plain_zero() else "nproc=2 tp=2 ep=2")
    one_step(tmp_path, hf_folder("glm4_moe"), corpus, "model.router_bias_rate=0.01", *ranks)
    router, chosen = (model := awkward_model("glm4_moe")).model.layers[1].mlp.gate, []
    router.register_forward_hook(lambda *call: chosen.append(call[2][2]))
    model(torch.tensor([ids + [0] * (SEQ_LEN - len(ids)) for ids in corpus.train]))
    load = chosen[0].flatten().bincount(minlength=8).float()
    expected = router.e_score_correction_bias - 0.01 * (load - load.mean()).sign()
    torch.testing.assert_close(
        exported(tmp_path)["model.layers.1.mlp.gate.e_score_correction_bias"], expected
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_each_parameters_module_is_called_in_order(name, hf_folder, corpus, tmp_path):
    """Otherwise overlapped gathering would not wait for it, once a bucket ends beside it."""
    chunks, called = [], []

    def note(module, _):
        (chunks if isinstance(module, Gpt) else called).append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(tmp_path, "model=hf", f"model.path={hf_folder(name)}", *corpus.overrides, "trainer.steps=0")
    owners = [module for module in chunks[0].modules() if list(module.parameters(recurse=False))]
    assert [module for module in dict.fromkeys(called) if module in owners] == owners
