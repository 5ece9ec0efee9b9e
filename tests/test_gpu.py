"""The CUDA path against transformers on a CPU. `make test-gpu` runs these."""

import pytest
import torch

from hydratron.metrics.devices import find_gpu
from hydratron.metrics.timers import PHASES
from hydratron.train.step import TrainStep
from tests.support import FAMILIES, assert_same_numbers, awkward_model, layout, reference_loss, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU")]
ONE = "distributed.nproc=1"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradient_match_transformers(name, precision, tolerance, hf_folder, corpus, tmp_path):
    source = [
        "model=hf",
        f"model.path={hf_folder(name)}",
        *corpus.overrides,
        f"trainer.precision={precision}",
    ]
    whole_corpus = ["trainer.steps=1", f"trainer.global_batch={len(corpus.train)}"]
    (row,) = train(tmp_path, *source, *whole_corpus, ONE, "trainer.compile=false")
    model = awkward_model(name)
    (loss := reference_loss(model, corpus.train)).backward()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=tolerance
    )


def test_compiled_kernels_give_the_same_numbers(small, tmp_path):
    fused, plain = (
        train(tmp_path / flag, *small, ONE, f"trainer.compile={flag}") for flag in ("true", "false")
    )
    assert_same_numbers(fused, plain, tolerance=1e-4)


@pytest.mark.parametrize("settings", ["optim=adamw", "optim=muon distributed.zero=true", "model=moe"])
def test_a_step_never_waits_for_the_gpu(settings, small, tmp_path, monkeypatch):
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


def test_a_bf16_run_resumes(small, tmp_path):
    run = [*small, ONE, "trainer.precision=bf16"]
    train(tmp_path / "run", *run, "trainer.stop_at=3")
    assert_same_numbers(train(tmp_path / "run", *run), train(tmp_path / "whole", *run), tolerance=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("ranks", ["zero=true overlap=true", "tp=2", "pp=2", "cp=2"])
def test_two_gpus_follow_one(ranks, small, tmp_path):
    rows = train(tmp_path / "two", *small, *layout(f"nproc=2 {ranks}"))
    assert_same_numbers(rows, train(tmp_path / "one", *small, ONE), tolerance=1e-4)
