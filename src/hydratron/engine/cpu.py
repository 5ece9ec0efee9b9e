"""Let Megatron-Core run on a CPU, although it names CUDA wherever it makes a tensor.

torch itself is left alone. Two patches, neither used when CUDA is available:

- `install` hands Megatron's modules a stand-in for their global name `torch`.
- `constructing` covers the two tensor methods that only Megatron's constructors call.
"""

import contextlib
import ctypes
import os
import platform
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FACTORIES = ("empty", "full", "ones", "tensor", "zeros")


class _StandIn(types.ModuleType):
    """A module with a few names replaced."""

    is_hydratron_patch = True

    def __init__(self, real: types.ModuleType, **replaced: Any) -> None:
        super().__init__(real.__name__)
        vars(self).update(replaced, __getattr__=lambda name: getattr(real, name))


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def install() -> None:
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=lambda: None,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
    )
    stand_in = _StandIn(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in


def keep_freed_memory() -> None:
    """glibc hands each large tensor's memory back to the kernel, and every step then faults it in again."""
    configured = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not configured:
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


class _TensorsClaimCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:  # tied embeddings, before their first all-reduce
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):  # the optimizers sort parameters by this
            return result.replace("torch.", "torch.cuda.")
        return result


def constructing() -> contextlib.AbstractContextManager[Any]:
    """Enter this while building a Megatron model or optimizer."""
    return contextlib.nullcontext() if torch.cuda.is_available() else _TensorsClaimCuda()
