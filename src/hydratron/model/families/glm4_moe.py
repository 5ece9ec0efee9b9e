"""GLM-4 MoE: a few dense layers, then DeepSeek-V3's experts, and partial rotary positions."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, deepseek_v3, llama
from hydratron.model.layers.norm import Norm


def describe(config: Any) -> Architecture:
    arch = deepseek_v3.with_experts(llama.llama_like(config), config)
    norm = Norm(arch.rotary_dim, config.rms_norm_eps) if config.use_qk_norm else None
    return arch.changing("attention", qkv_bias=config.attention_bias, qk_norm=norm)


FAMILY = Family(
    describe,
    llama.FIELDS | deepseek_v3.EXPERT_FIELDS | {"attention_bias", "use_qk_norm"},
    deepseek_v3.FAMILY.naming,
    irrelevant=deepseek_v3.FAMILY.irrelevant,
    partial_rotary=True,
)
