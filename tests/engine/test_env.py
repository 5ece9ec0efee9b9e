import os
import sys
import textwrap

import pytest
import torch
from megatron.core.optimizer import FP32Optimizer, OptimizerConfig, optimizer
from megatron.core.pipeline_parallel import schedules
from torch.distributed.checkpoint import FileSystemReader

from hydratron.engine import cpu
from hydratron.engine.env import init_env
from hydratron.engine.releases import megatron_release
from tests.support import QUIET, command


def test_a_fresh_process_is_patched_once(tmp_path):
    (script := tmp_path / "init.py").write_text(
        textwrap.dedent("""
        import importlib, os, threading
        import torch
        from torch.distributed.checkpoint import FileSystemReader

        stock, zeros, before = FileSystemReader.read_data, torch.zeros, dict(os.environ)
        from hydratron.engine import cpu, env, reader
        assert FileSystemReader.read_data is stock and dict(os.environ) == before, "importing patched"

        working, cpu.install = cpu.install, lambda: 1 / 0
        try:
            env.init_env()
        except ZeroDivisionError:
            cpu.install = working
        from megatron.core.pipeline_parallel import schedules
        assert schedules.torch is torch and FileSystemReader.read_data is not stock, "not half-way"

        def patches():
            return FileSystemReader.read_data, schedules.torch, dict(os.environ)

        threads = [threading.Thread(target=env.init_env) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        first = patches()
        for module in cpu, reader, env:
            importlib.reload(module)
        env.init_env()
        assert patches() == first
        assert FileSystemReader.read_data.__wrapped__ is stock
        assert schedules.torch.zeros(1, device="cuda").is_cpu and torch.zeros is zeros
        assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "7"
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
        print("checked")
        """)
    )
    # Nothing else is printed: Megatron's warnings about absent libraries stay off the screen.
    assert command(script=script, env={"CUDA_DEVICE_MAX_CONNECTIONS": "7"}) == (0, "checked\n")


def test_no_cpu_support_is_installed_beside_cuda(monkeypatch):
    monkeypatch.setattr(schedules, "torch", torch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    init_env()
    assert schedules.torch is torch
    with cpu.constructing():
        assert torch.zeros(1).type() == "torch.FloatTensor"


@pytest.fixture
def broken_libraries(tmp_path):
    """The variables of a machine that has them installed, and no driver."""
    for name in "transformer_engine", "apex", "amp_C":
        (tmp_path / f"{name}.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


def test_transformer_engine_and_apex_are_not_picked_up(broken_libraries, small, tmp_path):
    env = broken_libraries | {"NVTE_FUSED_ATTN": "0"}
    status, output = command(*QUIET, *small, "distributed.zero=true", f"run_dir={tmp_path / 'run'}", env=env)
    assert status == 0, output


# When one of these fails, the installed release no longer needs the patch that the test names.


def test_the_stand_in_for_torch_is_still_needed(monkeypatch):
    monkeypatch.setattr(optimizer, "torch", torch)
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        FP32Optimizer(torch.optim.SGD([torch.zeros(1)]), OptimizerConfig(), None)


def test_tensors_must_still_claim_cuda():
    init_env()
    inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with pytest.raises(TypeError, match=r"torch\.cuda\.FloatTensor"):
        optimizer.Float16OptimizerWithFloat16Params(inner, OptimizerConfig(bf16=True), None, None)


def test_the_optional_libraries_must_still_be_hidden(broken_libraries):
    code = "from hydratron.engine import env; env.optional.hide_libraries = list; env.import_megatron()"
    status, output = command(launcher=["-c"], script=code, env=broken_libraries)
    assert status == 1 and "libcuda.so.1" in output


@pytest.mark.skipif(hasattr(torch.jit, "script"), reason="this torch has torch.jit.script")
def test_only_releases_before_0_21_need_torch_jit_script():
    _, output = command(launcher=["-c"], script="import megatron.core.models.gpt")
    assert ("no attribute 'script'" in output) == ("0.21" not in megatron_release()), output


def test_the_stock_reader_is_still_serial(tmp_path, monkeypatch):
    import threading

    import torch.distributed.checkpoint as dcp

    init_env()
    state = {str(n): torch.ones(4) for n in range(8)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    monkeypatch.setattr(FileSystemReader, "read_data", FileSystemReader.read_data.__wrapped__)
    loaders, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: loaders.append(threading.get_ident()) or load(*a, **k))
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert loaders == [threading.get_ident()] * 8
