"""Differences between releases of Megatron-Core and torch, found by feature and never by version number."""

import dataclasses
from importlib.metadata import version
from typing import Any

import torch.distributed as dist
from megatron.core.fp8_utils import quantize_param_shard
from megatron.core.transformer import TransformerConfig

from hydratron.errors import UserError

# The GPU tests run on torch 2.11, which has only the older name. Later releases deprecate it.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def megatron_release() -> str:
    return f"megatron-core {version('megatron-core')}"


def has_field(config_class: Any, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(config_class))


def has_pipeline_layouts() -> bool:
    return has_field(TransformerConfig, "pipeline_model_parallel_layout")


def has_plain_zero() -> bool:
    """Whether the distributed optimizer's FP8 step does without Transformer Engine, given nothing to do."""
    try:
        quantize_param_shard([], [], [], None)
    except RuntimeError:
        return False
    return True


def check_release(pp: int, zero: bool) -> None:
    if pp > 1 and not has_pipeline_layouts():
        lack = f"the pipeline layouts that distributed.pp={pp} needs"
    elif zero and not has_plain_zero():
        lack = "a distributed optimizer that works without Transformer Engine, which distributed.zero needs"
    else:
        return
    raise UserError(f"{megatron_release()} lacks {lack}. Upgrade it, or leave that setting out.")
