"""transformers' own module in the trainer. tests/survey holds each model type against transformers."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from hydratron import api
from hydratron.errors import UserError
from hydratron.model import families
from hydratron.model.hf.speedups import OURS, Speedups
from hydratron.model.hf.trial import Trial
from hydratron.model.pretrained.configs import build_config
from tests.documents import documents_loss, write_documents
from tests.support import (
    FAMILIES,
    ROOT,
    assert_same_numbers,
    exported,
    gradient_descent,
    hydratron,
    layout,
    train,
)
from tests.survey.checks import check_step, load, small_model
from tests.survey.shrinking import small_fields

BACKEND = "model.backend=transformers"
MUON = ["optim=muon", "optim.lr=0.01", "optim.eps=1e-3"]


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Gives the overrides that train a small model of some type."""
    root = tmp_path_factory.mktemp("types")

    def overrides(model_type):
        if not (root / model_type).exists():
            small_model(small_fields(model_type)).save_pretrained(root / model_type)
        return ["model=hf", f"model.path={root / model_type}"]

    return overrides


def config_alone(folder, fields):
    """Without weights, so that a refusal shows that none were needed."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(fields))
    return ["model=hf", f"model.path={folder / 'model'}"]


@pytest.mark.parametrize(
    ("model_type", "optimizer", "first", "second"),
    [
        ("nemotron_h", MUON, "nproc=2 zero=true", "nproc=4 trainer.recompute=true"),
        ("phi", gradient_descent(0.1), "nproc=2 overlap=true zero=true trainer.micro_batch=1", "nproc=1"),
        ("olmoe", MUON, "trainer.micro_batch=1", "nproc=2 overlap=true"),
    ],
)
def test_a_run_from_scratch_resumes_on_another_world_size(model_type, optimizer, first, second, on, tmp_path):
    run = [
        *on(model_type),
        "model.pretrained=false",
        *write_documents(tmp_path).overrides,
        *optimizer,
        "trainer.steps=4",
    ]
    expected = train(tmp_path / "whole", *run)
    train(tmp_path / "run", *run, *layout(first), "trainer.stop_at=2")
    assert_same_numbers(train(tmp_path / "run", *run, *layout(second)), expected, 1e-4)
    torch.testing.assert_close(exported(tmp_path / "run"), exported(tmp_path / "whole"), rtol=0, atol=3e-5)
    assert ("train/aux_loss" in expected[0]) == (model_type == "olmoe")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "gemma3"])
def test_it_checks_a_native_family_from_scratch(name, hf_folder, tmp_path):
    run = ["model=hf", f"model.path={hf_folder(name)}", "model.pretrained=false", "trainer.steps=3"]
    run += [*write_documents(tmp_path).overrides, *(gradient_descent(0.1) if "qwen" in name else MUON)]
    assert_same_numbers(train(tmp_path / "theirs", *run, BACKEND), train(tmp_path / "ours", *run), 1e-4)
    with pytest.raises(UserError, match="backend: native -> transformers"):
        train(tmp_path / "ours", *run, BACKEND)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_run_resumes_though_its_rope_is_saved_under_older_names(backend, hf_folder, corpus, tmp_path):
    run = ["model=hf", f"model.path={hf_folder('phi3')}", f"model.backend={backend}", *corpus.overrides]
    train(tmp_path, *run, "trainer.steps=2", "trainer.stop_at=1")
    assert [row["step"] for row in train(tmp_path, *run, "trainer.steps=2")] == [1, 2]


def test_a_run_keeps_its_backend_when_native_layers_arrive(small, tmp_path):
    train(tmp_path / "run", *small, BACKEND, "trainer.stop_at=3")
    assert "llama" in families.NATIVE_TYPES
    assert_same_numbers(train(tmp_path / "run", *small), train(tmp_path / "whole", *small, BACKEND), 0)


@pytest.mark.parametrize("model_type", ["phi", "gemma4_text", "cohere"])
def test_a_users_objective_sees_the_models_own_logits(model_type, on, tmp_path):
    """These have a bias, a cap and a scale."""
    corpus, own = (
        write_documents(tmp_path),
        [f"code.dir={ROOT / 'tests/model'}", "objective._target_=objectives.whole_logits"],
    )
    (row,) = train(
        tmp_path / "step", *on(model_type), *corpus.overrides, *gradient_descent(1), "trainer.steps=1", *own
    )
    model = load(on(model_type)[1].removeprefix("model.path="))
    (loss := documents_loss(model, corpus.train)).backward()
    check_step(model, loss, row, tmp_path, corpus)


def test_frozen_tensors_stay_and_a_torch_optimizer_trains_the_rest(on, corpus, tmp_path):
    run = [*on("olmoe"), *corpus.overrides, "model.freeze=[*.1.mlp.experts,*.embed_tokens]", "optim=torch"]
    run += ["optim.torch._target_=torch.optim.SGD", "optim.lr=0.1", *layout("nproc=2 zero=true")]
    train(tmp_path, *run, "trainer.steps=2")
    before = load(on("olmoe")[1].removeprefix("model.path=")).state_dict()
    same = {
        name for name, after in api.load_model(tmp_path).state_dict().items() if after.equal(before[name])
    }
    experts = {f"model.layers.1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert same == {"model.embed_tokens.weight", *experts}


def test_a_leak_that_no_list_knows_is_found(hf_folder, tmp_path, monkeypatch):
    plain = modeling_llama.LlamaMLP.forward
    shifted = lambda self, x: plain(self, x + torch.nn.functional.pad(x, (0, 0, 1, -1)))  # noqa: E731
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", shifted)
    corpus, run = write_documents(tmp_path), ["model=hf", f"model.path={hf_folder('llama')}", BACKEND]
    (row,) = train(tmp_path / "run", *run, *corpus.overrides, "trainer.steps=0")
    assert "one at a time" in (tmp_path / "run/train.log").read_text()
    assert row["val/loss"] == pytest.approx(
        documents_loss(load(hf_folder("llama")), corpus.validation).item(), rel=1e-5
    )


def test_rounding_in_a_deep_model_is_not_taken_for_a_difference():
    fields = small_fields("gemma4_text") | {
        "num_hidden_layers": 30,
        "num_kv_shared_layers": 0,
        "head_dim": 256,
    }
    fields |= {"layer_types": ["sliding_attention"] * 29 + ["full_attention"], "per_layer_config": {}}
    trial = Trial(
        build_config(fields | {"num_experts": 16, "top_k_experts": 8}), 257, 64, torch.device("cpu")
    )
    found = trial.findings(needs_routers=False, recomputed=[])
    assert found.packs and found.speedups == Speedups(OURS, OURS, norms=True)


def test_what_acts_only_in_long_rows_is_honoured(tmp_path):
    """Llama 4's chunks are longer than the trial's rows, and its attention is not told of them."""
    fields = small_fields("llama4_text") | {"attention_chunk_size": 50, "floor_scale": 45}
    small_model(fields).save_pretrained(source := tmp_path / "model")
    corpus = write_documents(tmp_path, ([[72]], [[72], [10, 62]]))
    (row,) = train(tmp_path / "run", "model=hf", f"model.path={source}", *corpus.overrides, "trainer.steps=0")
    assert row["val/loss"] == pytest.approx(documents_loss(load(source), corpus.validation).item(), rel=1e-6)


@pytest.mark.parametrize(
    ("model_type", "changes", "overrides", "message"),
    [
        ("bert", {"is_decoder": False}, "", "not causal.*is_decoder=true"),
        ("bart", {"is_encoder_decoder": True}, "", "is_encoder_decoder=true"),
        ("phi", {"is_causal": False}, "", "is_causal=False"),
        ("phi", {}, "nproc=2 tp=2", r"distributed\.tp=2 needs native layers.*distributed\.zero"),
        ("phi", {}, "nproc=2 pp=2", r"distributed\.pp=2 needs native layers"),
        ("olmoe", {}, "nproc=2 ep=2", r"distributed\.ep=2 needs native layers"),
        ("phi", {}, "model.backend=native", "'phi' has no native layers"),
        ("phi", {}, "+model.config.hiden_size=8", "Did you mean .*hidden_size"),
        ("phi", {}, "model.mlp._target_=torch.nn.Identity", "replaces a native sublayer"),
        ("phi", {}, "model.router_bias_rate=0.1", "needs the native layers"),
        ("phi", {"quantization_config": {"quant_method": "gptq"}}, "", "quant_method=gptq"),
        ("opt", {"max_position_embeddings": 20}, "", "data.seq_len=20 or less"),
        ("roberta", {"max_position_embeddings": 24}, "", "data.seq_len=23 or less"),
    ],
)
def test_a_refusal_comes_before_the_weights(model_type, changes, overrides, message, corpus, tmp_path):
    run = config_alone(tmp_path, small_fields(model_type) | changes)
    overrides = [
        each if "." in each.partition("=")[0] else f"distributed.{each}" for each in overrides.split()
    ]
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", *run, *corpus.overrides, *overrides)


def test_a_models_own_code_is_never_run(on, corpus, tmp_path):
    small_model(small_fields("phi")).save_pretrained(source := tmp_path / "model")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = json.loads((source / "config.json").read_text())
    fields["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (source / "config.json").write_text(json.dumps(fields))
    train(tmp_path / "run", "model=hf", f"model.path={source}", *corpus.overrides, "trainer.steps=1")
    assert (
        not (tmp_path / "ran").exists()
        and "auto_map" not in api.load_model(tmp_path / "run").config.to_dict()
    )


def test_a_preset_of_any_type_trains_plans_and_generates(tmp_path):
    run = ["model.config.model_type=arcee", "model.config.num_hidden_layers=1", "data.seq_len=16"]
    train(tmp_path, *run, "trainer.steps=2", "trainer.eval_batches=1")
    status, output = hydratron("generate", tmp_path, "import os", "--max-tokens", 3)
    assert status == 0 and "import os" in output, output
    status, output = hydratron("plan", *run, "--gpu", "H100", "--gpus", 8)
    assert status == 0 and f"{api.load_model(tmp_path).num_parameters():,}" in output, output
    assert "1. dp 8" in output and "(1 of 1)" in output


def test_a_part_of_one_layer_types_rope_is_overridden(hf_folder, corpus, tmp_path):
    run = ["model=hf", f"model.path={hf_folder('gemma3')}", *corpus.overrides, "trainer.steps=0"]
    train(tmp_path / "run", *run, "+model.config.rope_parameters.full_attention.factor=8.0")
    before, after = FAMILIES["gemma3"][1]["rope_parameters"], api.load_model(tmp_path / "run").config
    assert after.rope_parameters == before | {"full_attention": before["full_attention"] | {"factor": 8.0}}
    assert AutoConfig.from_pretrained(hf_folder("gemma3")).rope_parameters == before
    with pytest.raises(UserError, match="for each type of layer"):
        train(tmp_path / "flat", *run, "+model.config.rope_parameters.factor=8.0")
