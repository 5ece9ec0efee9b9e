"""OLMo 2: norms after each block instead of before it, and QK-norm over all heads at once."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, gemma2, llama, qwen3
from hydratron.model.naming import Naming


def with_olmo_norms(arch: Architecture, config: Any) -> Architecture:
    arch = qwen3.with_qk_norm(arch, config).changing("attention", qk_norm_spans_heads=True)
    for block in "attention", "mlp":
        arch = arch.filling(f"{block}_norm", [None] * arch.depth)
        arch = arch.filling(f"post_{block}_norm", [arch.final_norm] * arch.depth)
    return arch


FAMILY = Family(
    lambda config: with_olmo_norms(llama.llama_like(config), config),
    llama.FIELDS | {"attention_bias"},
    Naming(qwen3.MODULES | gemma2.MODULES),
)
