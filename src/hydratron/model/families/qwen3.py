"""Qwen3: Qwen2 with normalised queries and keys, and without the fixed bias."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, qwen2


def describe(config: Any) -> Architecture:
    bias = config.attention_bias
    return replace(qwen2.describe(config), qkv_bias=bias, proj_bias=bias, qk_norm=True)


FAMILY = Family(
    describe,
    qwen2.FAMILY.fields | {"attention_bias"},
    {
        **llama.MODULES,
        "q_norm": (llama.LAYER + "self_attn.q_norm",),
        "k_norm": (llama.LAYER + "self_attn.k_norm",),
    },
)
