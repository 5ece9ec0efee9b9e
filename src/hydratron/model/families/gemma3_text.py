"""Gemma 3: Gemma 2 with normalised queries and keys in place of capped scores."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, gemma2, qwen3
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming


def describe(config: Any) -> Architecture:
    norm = Norm(config.head_dim, config.rms_norm_eps, zero_centered=True)
    return gemma2.gemma_like(config).changing("attention", qk_norm=norm)


FAMILY = Family(
    describe,
    gemma2.FIELDS,
    Naming(qwen3.MODULES | gemma2.MODULES),
    irrelevant=frozenset({"attn_logit_softcapping", "_sliding_window_pattern"}),
)
