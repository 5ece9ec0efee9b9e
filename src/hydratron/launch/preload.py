"""Imported by the fork server alone, so that each rank finds the slow imports done."""

import importlib
import os

import torch

from hydratron.engine.env import import_megatron


def _has_gpu() -> bool:
    """Asked in a child: even counting GPUs can start CUDA, as it does for MIG slices."""
    if (child := os.fork()) == 0:
        os._exit(torch.cuda.is_available())
    return os.waitpid(child, 0)[1] != 0


# Megatron may start CUDA while it loads, and a process that was forked after that cannot use it.
if not _has_gpu():
    import_megatron()
    importlib.import_module("hydratron.train.recipe")
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401
