"""DeepSeek-V3 and R1: latent attention, a few dense layers, then experts beside a shared one."""

import math
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, mixtral, qwen3_moe
from hydratron.model.layers.experts import Experts, SigmoidRouting
from hydratron.model.layers.latent_attention import LatentAttention
from hydratron.model.layers.mlp import Mlp
from hydratron.model.naming import Naming

ATTENTION_FIELDS = {"q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
ATTENTION_FIELDS |= {"rope_interleave", "attention_bias"}
EXPERT_FIELDS = {"n_routed_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"}
EXPERT_FIELDS |= {"n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"}
EXPERT_FIELDS |= {"n_shared_experts", "first_k_dense_replace"}
ATTENTION, SHARED = llama.LAYER + "self_attn.", llama.LAYER + "mlp.shared_experts."
MODULES = {
    **qwen3_moe.MODULES,
    "q": (ATTENTION + "q_proj",),
    "q_down": (ATTENTION + "q_a_proj",),
    "q_latent_norm": (ATTENTION + "q_a_layernorm",),
    "q_up": (ATTENTION + "q_b_proj",),
    "kv_down": (ATTENTION + "kv_a_proj_with_mqa",),
    "kv_latent_norm": (ATTENTION + "kv_a_layernorm",),
    "kv_up": (ATTENTION + "kv_b_proj",),
    "router_bias": (llama.LAYER + "mlp.gate",),
    "shared_fc1": (SHARED + "gate_proj", SHARED + "up_proj"),
    "shared_fc2": (SHARED + "down_proj",),
}


def with_experts(arch: Architecture, config: Any) -> Architecture:
    if config.first_k_dense_replace >= arch.depth:
        return arch
    if not config.n_shared_experts:
        raise UserError("native layers need n_shared_experts of 1 or more")
    hidden, width, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
    experts = Experts(
        *(
            hidden,
            width,
            activation,
            config.n_routed_experts,
            config.num_experts_per_tok,
            config.norm_topk_prob,
        ),
        sigmoid=SigmoidRouting(config.n_group, config.topk_group, config.routed_scaling_factor),
        shared=Mlp(hidden, width * config.n_shared_experts, activation),
    )
    dense = config.first_k_dense_replace
    return arch.filling("mlp", [each.mlp if n < dense else experts for n, each in enumerate(arch.layers)])


def describe(config: Any) -> Architecture:
    if config.num_key_value_heads != config.num_attention_heads or config.head_dim != config.qk_rope_head_dim:
        raise UserError(
            "latent attention needs a key-value head for each head, and head_dim=qk_rope_head_dim"
        )
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2  # YaRN's temperature
    attention = LatentAttention(
        *(config.hidden_size, config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank),
        *(config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim),
        scale=scale,
        interleaved=config.rope_interleave,
        bias=config.attention_bias,
    )
    arch = with_experts(llama.llama_like(config), config)
    return arch.filling("attention", [attention] * arch.depth)


FAMILY = Family(
    describe,
    llama.FIELDS | ATTENTION_FIELDS | EXPERT_FIELDS,
    Naming(MODULES, mixtral.EXPERT_STACKS),
    irrelevant=frozenset(
        {"pretraining_tp", "qk_head_dim", "num_nextn_predict_layers", "output_router_logits"}
    ),
)
