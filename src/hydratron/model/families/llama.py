"""Llama, with SmolLM2 and Llama 3. Most other families are described as changes to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family
from hydratron.model.layers import Layer, Sublayer
from hydratron.model.layers.attention import Attention
from hydratron.model.layers.mlp import Mlp
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming

FIELDS = frozenset(
    {
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_act",
        "max_position_embeddings",
        "rope_parameters",
        "rms_norm_eps",
        "tie_word_embeddings",
        "initializer_range",
    }
)

LAYER = "model.layers.{layer}."
MODULES = {
    "embedding": ("model.embed_tokens",),
    "attention_norm": (LAYER + "input_layernorm",),
    "attention": (LAYER + "self_attn",),
    "qkv": (LAYER + "self_attn.q_proj", LAYER + "self_attn.k_proj", LAYER + "self_attn.v_proj"),
    "proj": (LAYER + "self_attn.o_proj",),
    "mlp_norm": (LAYER + "post_attention_layernorm",),
    "mlp": (LAYER + "mlp",),
    "fc1": (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj"),
    "fc2": (LAYER + "mlp.down_proj",),
    "final_norm": ("model.norm",),
    "output": ("lm_head",),
}
NAMING = Naming(MODULES)


def llama_like(config: Any, windows: Sequence[int | None] = (), mlp: Sublayer | None = None) -> Architecture:
    """`windows` has each layer's sliding window."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    norm = Norm(hidden, config.rms_norm_eps)
    attention = Attention(hidden, heads, config.num_key_value_heads, head_dim)
    mlp = mlp or Mlp(hidden, config.intermediate_size, config.hidden_act)
    windows = windows or [None] * config.num_hidden_layers
    types = [None] * len(windows) if "rope_type" in config.rope_parameters else config.layer_types
    attentions = [
        replace(attention, window=size, layer_type=kind) for size, kind in zip(windows, types, strict=True)
    ]
    return Architecture(
        vocab=config.vocab_size,
        hidden=hidden,
        layers=tuple(Layer(norm, each, norm, mlp) for each in attentions),
        final_norm=norm,
        max_positions=config.max_position_embeddings,
        rope=dict(config.rope_parameters),
        rotary_dim=head_dim,
        tied=config.tie_word_embeddings,
        init_std=config.initializer_range,
        frozen_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    )


def same_windows(config: Any) -> list[int | None]:
    return [config.sliding_window] * config.num_hidden_layers


def layer_windows(config: Any) -> tuple[int | None, ...]:
    """For the families whose config has `layer_types`."""
    windows = {"full_attention": None} | (
        {"sliding_attention": config.sliding_window} if config.sliding_window is not None else {}
    )
    for kind in set(config.layer_types) - windows.keys():
        raise UserError(
            f"layer_types holds {kind!r}. Layers are full_attention, or sliding_attention if the config has "
            "a sliding_window (and, in a Qwen, use_sliding_window)."
        )
    return tuple(windows[kind] for kind in config.layer_types)


def with_attention_bias(arch: Architecture, config: Any) -> Architecture:
    return arch.changing("attention", qkv_bias=config.attention_bias, proj_bias=config.attention_bias)


def with_biases(arch: Architecture, config: Any) -> Architecture:
    return with_attention_bias(arch, config).changing("mlp", bias=config.mlp_bias)


def describe(config: Any) -> Architecture:
    return with_biases(llama_like(config), config)


FAMILY = Family(
    describe, FIELDS | {"attention_bias", "mlp_bias"}, NAMING, irrelevant=frozenset({"pretraining_tp"})
)
