"""Differences between Megatron-Core releases, found by looking for features and never by version number."""

import dataclasses
import inspect
from importlib.metadata import version
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from hydratron.config.layout import Layout
from hydratron.errors import UserError


def megatron_release() -> str:
    return f"megatron-core {version('megatron-core')}"


def has_field(config_class: Any, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(config_class))


def pipeline_fields(layout: Layout, layers: int) -> dict[str, Any]:
    """The `TransformerConfig` fields for stages of unequal depth."""
    stages = layout.stage_layers(layers)
    if len(set(stages)) == 1:
        return {}
    if not has_field(TransformerConfig, "pipeline_model_parallel_layout"):
        raise UserError(
            f"{megatron_release()} cannot split {layers} layers into {len(stages)} uneven pipeline stages. "
            "Choose pp x vpp to divide the layers, or upgrade megatron-core."
        )
    contents = [["decoder"] * count for count in stages]
    contents[0].insert(0, "embedding")
    contents[-1].append("loss")
    return {"pipeline_model_parallel_layout": contents}


def virtual_stage_arguments(model_class: type, layout: Layout, chunk: int) -> dict[str, Any]:
    """How to tell a model which interleaved chunk it is: by an argument, or earlier by a global."""
    if layout.vpp == 1:
        return {}
    if "vp_stage" in inspect.signature(model_class).parameters:
        return {"vp_stage": chunk}
    parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
    return {}
