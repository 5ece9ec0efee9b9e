"""Imported by the fork server alone, so that each rank finds the slow imports done."""

import importlib

import torch

from hydratron.engine.env import import_megatron

# Megatron and its optional libraries may start CUDA while they load, and a fork could then not use it.
if not torch.cuda.device_count():
    import_megatron()
    importlib.import_module("hydratron.training.recipe")
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401
