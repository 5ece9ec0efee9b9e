"""The CUDA path against transformers on a CPU. `make test-gpu` runs these."""

import random

import pytest
import torch

from hydratron.metrics.devices import find_gpu
from hydratron.metrics.timers import PHASES
from hydratron.model.hf.trial import Trial
from hydratron.model.kernels.attention import Scoring, attend
from hydratron.model.pretrained.configs import build_config
from hydratron.train.step import TrainStep
from tests.documents import write_documents
from tests.support import FAMILIES, assert_same_numbers, awkward_model, layout, reference_loss, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU")]
ONE = "distributed.nproc=1"


TOLERANCES = {"fp32": 2e-4, "bf16": 5e-2}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("backend", "is_packed"), [("native", False), ("native", True), ("transformers", True)]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradient_match_transformers(
    name, backend, is_packed, precision, hf_folder, corpus, tmp_path
):
    corpus = write_documents(tmp_path, ([[24], [7, 1, 16], [2, 9]], [[9, 15]])) if is_packed else corpus
    run = ["model=hf", f"model.path={hf_folder(name)}", f"model.backend={backend}", "trainer.steps=1"]
    run += [f"trainer.global_batch={len(corpus.train)}", *corpus.overrides, f"trainer.precision={precision}"]
    (row,) = train(tmp_path / "run", *run, ONE, "trainer.compile=false")
    model = awkward_model(name)
    (loss := reference_loss(model, corpus.train)).backward()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=TOLERANCES[precision]
    )


@pytest.mark.parametrize("draw", range(24))
def test_attention_in_bf16_follows_fp32_on_a_cpu(draw):
    rng = random.Random(torch.manual_seed(draw).initial_seed())
    (size, value_size), kv_heads = (
        rng.choice([(64, 64), (256, 256), (96, 64), (20, 20)]),
        rng.choice([1, 2, 4]),
    )
    shapes = (300, 2, 4, size), (300, 2, kv_heads, size), (300, 2, kv_heads, value_size), (4,)
    inputs, pull = [torch.randn(shape).bfloat16() for shape in shapes], torch.randn(300, 2, 4, value_size)
    window, cap, has_sinks = rng.choice([None, 1, 130]), rng.choice([None, None, 5.0]), rng.random() < 0.5
    lengths, results = rng.choice([None, [1, 170, 129, 300]]), []
    for device, dtype in ("cuda", torch.bfloat16), ("cpu", torch.float32):
        q, k, v, sinks = leaves = [each.to(device, dtype).requires_grad_() for each in inputs]
        out = attend(q, k, v, Scoring(window, None, cap, sinks if has_sinks else None), lengths)
        grads = torch.autograd.grad(out, leaves[: 3 + has_sinks], pull.to(out))
        results.append([each.float().cpu() for each in (out, *grads)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= 0.03 * expected.norm() + 1e-3


def test_compiled_kernels_give_the_same_numbers(small, tmp_path):
    fused, plain = (
        train(tmp_path / flag, *small, ONE, f"trainer.compile={flag}") for flag in ("true", "false")
    )
    assert_same_numbers(fused, plain, tolerance=1e-4)


@pytest.fixture
def forbid_waiting(monkeypatch):
    real_step, steps = TrainStep.run, []

    def strict_step(*arguments):
        steps.append(1)
        # The first steps set things up.
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 2 else "default")
        try:
            return real_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "run", strict_step)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "phi3"])
def test_no_family_waits_for_the_gpu(name, backend, hf_folder, tmp_path, forbid_waiting):
    run = ["model=hf", f"model.path={hf_folder(name)}", f"model.backend={backend}", "trainer.steps=4", ONE]
    run += [*write_documents(tmp_path).overrides, "trainer.precision=bf16", "trainer.compile=false"]
    assert train(tmp_path / "run", *run)[-1]["step"] == 4


@pytest.mark.parametrize("settings", ["optim=adamw", "optim=muon distributed.zero=true", "model=moe"])
def test_a_step_never_waits_for_the_gpu(settings, small, tmp_path, forbid_waiting):
    row = train(tmp_path, *small, ONE, "trainer.precision=auto", *settings.split())[-1]
    assert all(row[f"time/{phase}"] > 0 for phase in ("forward", "backward", "optimizer"))
    assert sum(row[f"time/{phase}"] for phase in (*PHASES, "other")) == pytest.approx(row["time/step"])
    assert ("perf/mfu" in row) == bool(find_gpu(torch.cuda.get_device_name()))


@pytest.mark.parametrize(
    "settings",
    ["model=moe model.config.num_local_experts=256 data.seq_len=16", "data.isolate_documents=true"],
    ids=["experts without tokens", "isolated documents"],
)
def test_the_kernels_for_bf16_follow_those_for_fp32(settings, tmp_path):
    run = [*settings.split(), ONE, "trainer.steps=3", "trainer.eval_batches=1", "optim.lr=1e-4"]
    half, full = (train(tmp_path / each, *run, f"trainer.precision={each}") for each in ("bf16", "fp32"))
    assert_same_numbers(half, full, tolerance=5e-2)


def test_the_trial_of_a_large_model_takes_little_memory():
    torch.cuda.reset_peak_memory_stats()
    before, config = torch.cuda.memory_allocated(), build_config({"model_type": "llama"})  # 27 GB in fp32
    assert Trial(config, config.vocab_size, 2048, torch.device("cuda")).findings(False, []).packs
    assert torch.cuda.max_memory_allocated() - before < 5e9


def test_a_bf16_run_resumes(small, tmp_path):
    run = [*small, ONE, "trainer.precision=bf16"]
    train(tmp_path / "run", *run, "trainer.stop_at=3")
    assert_same_numbers(train(tmp_path / "run", *run), train(tmp_path / "whole", *run), tolerance=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("ranks", ["zero=true overlap=true", "tp=2", "pp=2", "cp=2"])
def test_two_gpus_follow_one(ranks, small, tmp_path):
    rows = train(tmp_path / "two", *small, *layout(f"nproc=2 {ranks}"))
    assert_same_numbers(rows, train(tmp_path / "one", *small, ONE), tolerance=1e-4)
