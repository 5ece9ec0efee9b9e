"""Checkpoints as they are published: multimodal, with extra layers, or quantized. Both backends read them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hydratron import api
from hydratron.checkpoint.export import export
from hydratron.errors import UserError
from tests.documents import documents_loss, write_documents
from tests.model.test_import import edit_config, edit_weights
from tests.support import exported, gradient_descent, layout, train
from tests.survey.checks import check_step, load, small_model
from tests.survey.shrinking import small_fields

BACKENDS = ["model.backend=native", "model.backend=transformers"]


def imported(run_dir, source, corpus, *overrides):
    train(run_dir, "model=hf", f"model.path={source}", *corpus.overrides, "trainer.steps=0", *overrides)
    return exported(run_dir)


@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [
        ("gemma3", "nproc=2 tp=2"),
        ("qwen3_5_moe", "nproc=2 ep=2"),
        ("mistral3", "nproc=1"),
        ("gemma4", "nproc=1"),
    ],
)
def test_the_text_model_trains_and_the_export_is_whole(model_type, ranks, tmp_path):
    small_model(small_fields(model_type)).save_pretrained(source := tmp_path / "model")
    (source / "preprocessor_config.json").write_text('{"size": 3}')
    corpus, model = write_documents(tmp_path), load(source)
    (loss := documents_loss(model, corpus.train)).backward()
    run = ["model=hf", f"model.path={source}", *corpus.overrides, *gradient_descent(1)]
    train(tmp_path / "parent", *run, "trainer.steps=0")
    run += [f"checkpoint.init_from={tmp_path}/parent", *layout(ranks)]
    (source / "model.safetensors").unlink()  # the run needs it no more
    (row,) = train(tmp_path / "step", *run, "trainer.steps=1")
    check_step(model, loss, row, tmp_path, corpus)
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 3}'
    assert not (tmp_path / "out/carried").exists()
    assert api.load_model(tmp_path / "step").config.model_type == model.config.text_config.model_type


def test_a_whole_model_that_computes_something_else_is_refused(corpus, tmp_path):
    fields = small_fields("gemma3")
    fields["text_config"]["final_logit_softcapping"] = 1.0  # which only the text model's class applies
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match="gemma3 computes other logits"):
        imported(tmp_path / "run", tmp_path, corpus)


@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_for_multi_token_prediction_travel_along(backend, hf_folder, corpus, tmp_path):
    source = shutil.copytree(hf_folder("deepseek_v3"), tmp_path / "model")
    edit_weights(source, lambda weights: weights.update({"model.layers.3.eh_proj.weight": torch.randn(4, 8)}))
    run = ["model=hf", f"model.path={source}", backend, *corpus.overrides, "optim.lr=0", "trainer.steps=2"]
    train(tmp_path / "run", *run, "trainer.stop_at=1")
    original = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    shutil.rmtree(source)
    train(tmp_path / "run", *run)
    torch.testing.assert_close(exported(tmp_path / "run"), original, rtol=0, atol=0)


def to_fp8(folder, block):
    """Returns the values that the file then stands for."""
    weights = load_file(folder / "model.safetensors")
    expected = dict(weights)
    for name in [name for name in weights if "_proj" in name and name.endswith("weight")]:
        rows, columns = weights[name].shape
        scales = 0.001 + 0.01 * torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        factors = scales[torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]]
        weights[name] = (weights[name] / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"], expected[name] = scales, weights[name].float() * factors
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return expected


@pytest.mark.parametrize("settings", ["nproc=2 tp=2 ep=2", "model.backend=transformers"])
def test_fp8_with_short_last_blocks(settings, hf_folder, corpus, tmp_path):
    expected = to_fp8(source := shutil.copytree(hf_folder("deepseek_v3"), tmp_path / "model"), [12, 7])
    torch.testing.assert_close(
        imported(tmp_path / "run", source, corpus, *layout(settings)), expected, rtol=0, atol=0
    )
    export(tmp_path / "run", tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_fp8_gives_what_transformers_makes_of_it(hf_folder, corpus, tmp_path):
    pytest.importorskip("accelerate")
    to_fp8(source := shutil.copytree(hf_folder("llama"), tmp_path / "model"), [4, 8])
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).state_dict()
    torch.testing.assert_close(imported(tmp_path / "run", source, corpus), dict(expected), rtol=0, atol=0)


def test_fp8_without_its_scales_is_refused(hf_folder, corpus, tmp_path):
    to_fp8(source := shutil.copytree(hf_folder("llama"), tmp_path / "model"), [4, 8])
    edit_weights(source, lambda weights: weights.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(UserError, match=r"up_proj\.weight is stored in FP8 without a scale"):
        imported(tmp_path / "run", source, corpus)


@pytest.mark.parametrize("settings", ["nproc=2 ep=2", "model.backend=transformers"])
def test_mxfp4_gives_what_transformers_makes_of_it(settings, corpus, tmp_path):
    small_model(small_fields("gpt_oss") | {"intermediate_size": 96}).save_pretrained(
        source := tmp_path / "model"
    )
    weights = load_file(source / "model.safetensors")
    expected = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(weights, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(
        imported(tmp_path / "run", source, corpus, *layout(settings)), expected, rtol=0, atol=0
    )


def test_a_tensor_that_transformers_passes_over_is_exported(corpus, tmp_path):
    small_model(small_fields("gemma4_text")).save_pretrained(source := tmp_path / "model")
    name, unused = "model.layers.3.self_attn.k_proj.weight", torch.randn(64, 64)  # this layer shares its keys
    save_file(load_file(source / "model.safetensors") | {name: unused}, source / "model.safetensors")
    assert imported(tmp_path / "run", source, corpus)[name].equal(unused)


@pytest.mark.parametrize("model_type", ["minimax_m2", "nemotron_h"])
def test_what_a_bf16_model_keeps_in_fp32_is_not_rounded(model_type, corpus, tmp_path):
    small_model(small_fields(model_type)).save_pretrained(source := tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    tensors = {name: each.bfloat16() if each.dim() > 1 else each + 1e-4 for name, each in tensors.items()}
    save_file(tensors, source / "model.safetensors")
    after = imported(tmp_path / "run", source, corpus, "trainer.precision=bf16")
    assert all(after[name].float().equal(each.float()) for name, each in tensors.items())
