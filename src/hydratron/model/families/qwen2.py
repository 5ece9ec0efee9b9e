"""Qwen2: Llama with a bias on queries, keys and values, and a sliding window in chosen layers."""

from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama


def describe(config: Any) -> Architecture:
    return llama.llama_like(config, llama.layer_windows(config)).changing("attention", qkv_bias=True)


FAMILY = Family(
    describe,
    llama.FIELDS | {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"},
    llama.NAMING,
)
