"""Gemma 2: norms before and after each block, a scaled embedding, and soft caps on scores and logits."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama
from hydratron.model.layers.mlp import Mlp
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming

FIELDS = llama.FIELDS - {"hidden_act"} | {"hidden_activation", "attention_bias", "query_pre_attn_scalar"}
FIELDS |= {"sliding_window", "layer_types", "final_logit_softcapping"}
MODULES = {
    **llama.MODULES,
    "post_attention_norm": (llama.LAYER + "post_attention_layernorm",),
    "mlp_norm": (llama.LAYER + "pre_feedforward_layernorm",),
    "post_mlp_norm": (llama.LAYER + "post_feedforward_layernorm",),
}


def gemma_like(config: Any) -> Architecture:
    hidden = config.hidden_size
    mlp = Mlp(hidden, config.intermediate_size, config.hidden_activation)
    arch = llama.with_attention_bias(llama.llama_like(config, llama.layer_windows(config), mlp), config)
    norm = Norm(hidden, config.rms_norm_eps, zero_centered=True)
    for slot in "attention_norm", "post_attention_norm", "mlp_norm", "post_mlp_norm":
        arch = arch.filling(slot, [norm] * arch.depth)
    arch = arch.changing("attention", scale=config.query_pre_attn_scalar**-0.5)
    return replace(
        arch, final_norm=norm, embedding_scale=hidden**0.5, logit_cap=config.final_logit_softcapping
    )


FAMILY = Family(
    lambda config: gemma_like(config).changing("attention", score_cap=config.attn_logit_softcapping),
    FIELDS | {"attn_logit_softcapping"},
    Naming(MODULES),
)
