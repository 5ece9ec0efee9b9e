"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mistral

FIELDS = frozenset(
    {"num_local_experts", "num_experts_per_tok", "router_aux_loss_coef", "output_router_logits"}
)
EXPERT = llama.LAYER + "block_sparse_moe.experts.{expert}."


def describe(config: Any) -> Architecture:
    return replace(
        mistral.FAMILY.describe(config),
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        normalize_top_k=True,
    )


FAMILY = Family(
    describe,
    mistral.FAMILY.fields | FIELDS,
    {
        **llama.MODULES,
        "router": (llama.LAYER + "block_sparse_moe.gate",),
        "expert_fc1": (EXPERT + "w1", EXPERT + "w3"),
        "expert_fc2": (EXPERT + "w2",),
    },
)
