"""The config that Megatron's schedules, gradient buffers and linear layers read."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from hydratron.config.layout import Layout
from hydratron.model.blueprint import Blueprint


def megatron_config(arch: Blueprint, layout: Layout, dtype: torch.dtype) -> TransformerConfig:
    """Megatron only checks the sizes within a layer, as it builds none of those parts."""
    interleaved = layout.vpp > 1
    config = TransformerConfig(
        num_layers=arch.depth,
        hidden_size=arch.hidden,
        num_attention_heads=layout.tp * layout.cp,
        qk_layernorm=any(spec.role == "q_norm" for spec in arch.tensors),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if interleaved else None,
        context_parallel_size=layout.cp,
        sequence_parallel=layout.sequence_parallel,
        # Gradients are then plain sums over tokens, and not means over micro-batches or ranks.
        calculate_per_token_loss=True,
        # Batched messages between two interleaved stages could be matched in the wrong order.
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,
        **_uneven_stages(layout.stage_layers(arch.depth)),
    )
    # Given this, the constructor would ask for Megatron's own expert layers.
    config.expert_model_parallel_size = layout.ep
    return config


def _uneven_stages(depths: list[int]) -> dict[str, Any]:
    if len(set(depths)) == 1:
        return {}
    contents = [["decoder"] * count for count in depths]
    contents[0].insert(0, "embedding")
    contents[-1].append("loss")
    return {"pipeline_model_parallel_layout": contents}
