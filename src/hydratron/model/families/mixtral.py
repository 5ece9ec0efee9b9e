"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mistral
from hydratron.model.layers.experts import Experts
from hydratron.model.naming import Naming

FIELDS = frozenset(
    {"num_local_experts", "num_experts_per_tok", "router_aux_loss_coef", "output_router_logits"}
)
EXPERT = llama.LAYER + "block_sparse_moe.experts.{expert}."
MODULES = {
    **llama.MODULES,
    "router": (llama.LAYER + "block_sparse_moe.gate",),
    "expert_fc1": (EXPERT + "w1", EXPERT + "w3"),
    "expert_fc2": (EXPERT + "w2",),
}
EXPERT_STACKS = {
    "expert_fc1": llama.LAYER + "mlp.experts.gate_up_proj",
    "expert_fc2": llama.LAYER + "mlp.experts.down_proj",
}
PARAMETERS = {"router": llama.LAYER + "mlp.gate.weight", **EXPERT_STACKS}


def describe(config: Any) -> Architecture:
    sizes = config.hidden_size, config.intermediate_size
    experts = Experts(*sizes, config.hidden_act, config.num_local_experts, config.num_experts_per_tok, True)
    return llama.llama_like(config, llama.same_windows(config), experts)


FAMILY = Family(describe, mistral.FAMILY.fields | FIELDS, Naming(MODULES, PARAMETERS))
