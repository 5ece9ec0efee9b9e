"""SmolLM3: Llama with some layers that have no positions (NoPE), and perhaps a sliding window in those."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama

FIELDS = {"no_rope_layers", "no_rope_layer_interval", "use_sliding_window", "sliding_window", "layer_types"}


def describe(config: Any) -> Architecture:
    arch = llama.with_biases(llama.llama_like(config, llama.layer_windows(config)), config)
    attentions: list[Any] = [layer.attention for layer in arch.layers]
    uses_rope = config.no_rope_layers  # despite its name
    return arch.filling(
        "attention", [replace(each, rotary=bool(uses_rope[n])) for n, each in enumerate(attentions)]
    )


FAMILY = Family(describe, llama.FAMILY.fields | FIELDS, llama.NAMING)
