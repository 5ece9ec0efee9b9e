"""Prepare a process for training: environment variables, library patches and CPU support.

Each step recognises its own work on the patched object and keeps no flag of its own. So a second call
changes nothing, even after this module was reloaded, and a call that failed half-way can be repeated.
"""

import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydratron.engine import optional

ENVIRONMENT = {
    # Megatron overlaps communication with computation by relying on kernels starting in launch order.
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}

_MEGATRON_MODULES = ("models.gpt", "distributed", "optimizer", "pipeline_parallel")

# Kept on `sys` so that every copy of this module shares it.
_LOCK = vars(sys).setdefault("_hydratron_init_lock", threading.RLock())


def init_env() -> None:
    """Safe to call any number of times, from any thread. Variables that are already set are kept."""
    with _LOCK:
        set_variables()
        import_megatron()

        import torch

        from hydratron.engine import cpu, reader

        reader.install()
        if not torch.cuda.is_available():
            cpu.install()
            cpu.keep_freed_memory()


def set_variables() -> None:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # which torch ignores once this older name is set
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def import_megatron() -> None:
    """Import Megatron-Core without its optional libraries, and without its warnings about them."""
    optional.hide_libraries()
    for name in "megatron", "torch.utils.cpp_extension":
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    # From 0.21, about its global process groups. They remain in all releases that pyproject.toml admits.
    warnings.filterwarnings("ignore", message=r".* falls back to the global process groups")
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+_tensor` is deprecated")  # its calls
    with warnings.catch_warnings(), _with_jit_script():
        warnings.simplefilter("ignore")
        for module in _MEGATRON_MODULES:
            importlib.import_module(f"megatron.core.{module}")


@contextmanager
def _with_jit_script() -> Iterator[None]:
    """Releases before 0.21 name `torch.jit.script` as they load and never call it. torch 2.16 lacks it."""
    jit: Any = importlib.import_module("torch.jit")
    if lacking := not hasattr(jit, "script"):
        jit.script = lambda function: function
    try:
        yield
    finally:
        if lacking:
            del jit.script
