"""The CUDA branches, on a CPU that poses as a GPU, against one plain process."""

import os
import sys

import pytest

from tests.support import (
    QUIET,
    ROOT,
    SMALL_MODEL,
    assert_same_numbers,
    command,
    layout,
    read_metrics,
    sabotaged,
    train,
)

pytestmark = pytest.mark.slow


def simulate(tmp_path, *overrides, code="", may_wait=False):
    script = sabotaged(
        tmp_path, f"from tests import simulated_gpu\nsimulated_gpu.install({may_wait})\n{code}"
    )
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return command(
        *QUIET, *overrides, "trainer.compile=false", f"run_dir={tmp_path}/gpu", script=script, env=env
    )


@pytest.mark.parametrize(
    ("family", "precision", "ranks"),
    [
        ("gpt2", "fp32", "nproc=4 tp=2 pp=2 timers.level=trace"),
        ("qwen2", "bf16", "nproc=2 cp=2 zero=true overlap=true optim.kind=muon"),
        ("llama-tied", "fp32", "nproc=2 pp=2 vpp=2 zero=true overlap=true trainer.recompute=true"),
        ("qwen3_5_moe", "bf16", "nproc=2 cp=2"),
        ("deepseek_v3", "bf16", "nproc=2 tp=2 optim.kind=muon"),
        ("gpt_oss", "bf16", "nproc=1"),
        ("qwen3_moe", "bf16", "nproc=2 ep=2 zero=true"),
    ],
)
def test_the_cuda_branches_give_the_same_numbers(family, precision, ranks, hf_folder, corpus, tmp_path):
    muon = [setting for setting in ranks.split() if "muon" in setting]
    run = ["model=hf", f"model.path={hf_folder(family)}", *corpus.overrides, *muon, "trainer.steps=4"]
    run += ["optim.lr=1e-3", "optim.eps=1e-3", "checkpoint.every=1"]
    for stop in (2, 4) if "zero" in ranks else (4,):  # a start is slow, and ZeRO-1 has the most to resume
        settings = [*run, *layout(ranks), f"trainer.precision={precision}", f"trainer.stop_at={stop}"]
        status, output = simulate(tmp_path, *settings, may_wait="ep=" in ranks)
        assert status == 0 and f"{precision} on cuda" in output, output
    rows = read_metrics(tmp_path / "gpu")
    assert_same_numbers(rows, train(tmp_path / "cpu", *run), 1e-4 if precision == "fp32" else 5e-2)
    assert rows[-1]["perf/mfu"] > 0 and rows[-1]["time/backward"] > 0


@pytest.mark.parametrize(
    "optimizer", ["optim.rule._target_=lion.Lion", "optim=torch optim.torch._target_=lars.Lars"]
)
def test_the_users_own_code_gives_the_same_numbers(optimizer, small, tmp_path):
    own = f"""code.dir={ROOT / "examples"} objective._target_=label_smoothing.LabelSmoothing {optimizer}
        model.attention._target_=gated_attention.GatedAttention model.freeze=[*.0.mlp.*,*.up_proj.*]
        callbacks.a._target_=early_stopping.EarlyStopping optim.lr=1e-3"""
    run = [*small, *own.split()]
    for stop in 3, 6:
        settings = *run, *layout("nproc=2 tp=2"), f"trainer.stop_at={stop}"
        status, output = simulate(tmp_path, *settings, may_wait="torch" in optimizer)
        assert status == 0, output
    assert_same_numbers(read_metrics(tmp_path / "gpu"), train(tmp_path / "cpu", *run), 1e-3)


def test_isolated_documents_give_the_same_numbers(tmp_path):
    run = [*SMALL_MODEL[1:], "data.isolate_documents=true", "trainer.steps=2", "trainer.eval_batches=1"]
    status, output = simulate(tmp_path, *run)
    assert status == 0, output
    assert_same_numbers(read_metrics(tmp_path / "gpu"), train(tmp_path / "cpu", *run))


def test_an_expert_without_tokens_gets_no_gradient(small, tmp_path):
    run = [
        *small,
        "model=moe",
        "model.config.num_local_experts=64",
        "trainer.global_batch=1",
        "trainer.steps=1",
    ]
    status, output = simulate(tmp_path, *run, "trainer.precision=bf16")
    assert status == 0, output
    assert_same_numbers(read_metrics(tmp_path / "gpu"), train(tmp_path / "cpu", *run), 5e-2)


def test_running_out_of_memory_names_the_settings_that_help(small, tmp_path):
    code = """
import torch
from hydratron.model.gpt import Gpt
def forward(*_): raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has ...")
Gpt.forward = forward
"""
    status, output = simulate(tmp_path, *small, code=code)
    assert status == 1 and "2.00 GiB" in output and "trainer.micro_batch" in output, output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("loss.item()", "waits for the device"),
        ("loss[None] + torch.ones(1)", "on the host and on the device"),
        ("torch.distributed.all_reduce(torch.ones(1))", "over NCCL"),
    ],
)
def test_the_simulation_notices_a_mistake(mistake, complaint, small, tmp_path):
    code = "import torch\nfrom hydratron.optim.optimizer import Optimizer\n"
    status, output = simulate(
        tmp_path, *small, code=f"{code}Optimizer.step = lambda _, lr, loss, *rest: {mistake}"
    )
    assert status == 1 and complaint in output, output
