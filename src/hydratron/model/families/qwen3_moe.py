"""Qwen3-MoE: Qwen3 with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mixtral, qwen3

FIELDS = {"num_experts", "moe_intermediate_size", "norm_topk_prob"}
ATTENTION_FIELDS = {"attention_bias", "use_sliding_window", "sliding_window"}
EXPERT = llama.LAYER + "mlp.experts.{expert}."


def describe(config: Any) -> Architecture:
    return replace(
        llama.llama_like(config, config.sliding_window),
        qkv_bias=config.attention_bias,
        proj_bias=config.attention_bias,
        qk_norm=True,
        ffn=config.moe_intermediate_size,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        normalize_top_k=config.norm_topk_prob,
    )


FAMILY = Family(
    describe,
    llama.FIELDS | mixtral.FIELDS | FIELDS | ATTENTION_FIELDS,
    {
        **qwen3.FAMILY.modules,
        "router": (llama.LAYER + "mlp.gate",),
        "expert_fc1": (EXPERT + "gate_proj", EXPERT + "up_proj"),
        "expert_fc2": (EXPERT + "down_proj",),
    },
)
