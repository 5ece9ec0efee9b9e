"""Qwen3-MoE: Qwen3 with a mixture of experts in all layers or in chosen ones."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mixtral, qwen3
from hydratron.model.layers.experts import Experts
from hydratron.model.naming import Naming

FIELDS = {"num_experts", "moe_intermediate_size", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}
ATTENTION_FIELDS = {"attention_bias", "use_sliding_window", "sliding_window"}
EXPERT = llama.LAYER + "mlp.experts.{expert}."
MODULES = {
    **qwen3.MODULES,
    "router": (llama.LAYER + "mlp.gate",),
    "expert_fc1": (EXPERT + "gate_proj", EXPERT + "up_proj"),
    "expert_fc2": (EXPERT + "down_proj",),
}


def describe(config: Any) -> Architecture:
    routing = config.num_experts, config.num_experts_per_tok, config.norm_topk_prob
    experts = Experts(config.hidden_size, config.moe_intermediate_size, config.hidden_act, *routing)
    arch = qwen3.with_qk_norm(llama.llama_like(config, llama.same_windows(config)), config)
    mlps = [
        layer.mlp
        if number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step
        else experts
        for number, layer in enumerate(arch.layers)
    ]
    return arch.filling("mlp", mlps)


FAMILY = Family(
    describe, llama.FIELDS | mixtral.FIELDS | FIELDS | ATTENTION_FIELDS, Naming(MODULES, mixtral.PARAMETERS)
)
