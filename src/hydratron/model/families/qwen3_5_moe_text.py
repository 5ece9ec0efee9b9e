"""Qwen3.5-MoE: Qwen3.5 with a mixture of experts in every layer, beside a gated shared expert."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mixtral, qwen3_5_text, qwen3_moe
from hydratron.model.layers.experts import Experts
from hydratron.model.layers.mlp import Mlp
from hydratron.model.naming import Naming

FIELDS = {"num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"}
SHARED = llama.LAYER + "mlp.shared_expert"
MODULES = {
    **qwen3_5_text.MODULES,
    **qwen3_moe.MODULES,
    "shared_fc1": (f"{SHARED}.gate_proj", f"{SHARED}.up_proj"),
    "shared_fc2": (f"{SHARED}.down_proj",),
    "shared_gate": (f"{SHARED}_gate",),
}


def describe(config: Any) -> Architecture:
    hidden, activation = config.hidden_size, config.hidden_act
    routing = config.num_experts, config.num_experts_per_tok, True
    shared = Mlp(hidden, config.shared_expert_intermediate_size, activation)
    experts = Experts(
        hidden, config.moe_intermediate_size, activation, *routing, shared=shared, shared_gate=True
    )
    return qwen3_5_text.describe(config, experts)


FAMILY = Family(
    describe,
    (qwen3_5_text.FIELDS | mixtral.FIELDS | FIELDS) - {"intermediate_size", "num_local_experts"},
    Naming(MODULES, mixtral.EXPERT_STACKS, stacks_experts=True),
    partial_rotary=True,
)
