"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mixtral
from hydratron.model.layers.experts import ClampedSwiGlu, Experts
from hydratron.model.naming import Naming

FIELDS = {"num_experts", "attention_bias", "sliding_window", "layer_types", "swiglu_alpha", "swiglu_limit"}
MODULES = {
    **llama.MODULES,
    "router": (llama.LAYER + "mlp.router",),
    "expert_fc1": (llama.LAYER + "mlp.experts.{expert}.gate_up_proj",),
    "expert_fc2": (llama.LAYER + "mlp.experts.{expert}.down_proj",),
}


def describe(config: Any) -> Architecture:
    activation = ClampedSwiGlu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    routing = config.num_local_experts, config.num_experts_per_tok, True
    experts = Experts(config.hidden_size, config.intermediate_size, activation, *routing, bias=True)
    arch = llama.llama_like(config, llama.layer_windows(config), experts)
    return llama.with_attention_bias(arch, config).changing("attention", sinks=True)


FAMILY = Family(
    describe,
    llama.FIELDS - {"hidden_act"} | mixtral.FIELDS | FIELDS,
    Naming(
        MODULES,
        mixtral.EXPERT_STACKS,
        transposed=frozenset(mixtral.EXPERT_STACKS),
        stacks_experts=True,
        returns_pair=frozenset({"attention", "mlp"}),
    ),
    irrelevant=frozenset({"hidden_act"}),
)
