"""Qwen3: Qwen2 with normalised queries and keys, and without the fixed bias."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, qwen2
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming

MODULES = {
    **llama.MODULES,
    "q_norm": (llama.LAYER + "self_attn.q_norm",),
    "k_norm": (llama.LAYER + "self_attn.k_norm",),
}


def with_qk_norm(arch: Architecture, config: Any) -> Architecture:
    norm = Norm(arch.rotary_dim, config.rms_norm_eps)
    return llama.with_attention_bias(arch, config).changing("attention", qk_norm=norm)


FAMILY = Family(
    lambda config: with_qk_norm(qwen2.describe(config), config),
    qwen2.FAMILY.fields | {"attention_bias"},
    Naming(MODULES),
)
