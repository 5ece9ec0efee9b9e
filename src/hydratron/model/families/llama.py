"""Llama, with SmolLM2 and Llama 3. Most other families are described as changes to it."""

from dataclasses import replace
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family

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
    "qkv": (LAYER + "self_attn.q_proj", LAYER + "self_attn.k_proj", LAYER + "self_attn.v_proj"),
    "proj": (LAYER + "self_attn.o_proj",),
    "mlp_norm": (LAYER + "post_attention_layernorm",),
    "fc1": (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj"),
    "fc2": (LAYER + "mlp.down_proj",),
    "final_norm": ("model.norm",),
    "output": ("lm_head",),
}


def llama_like(config: Any, window: int | None = None) -> Architecture:
    return Architecture(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        ffn=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        rope=dict(config.rope_parameters),
        windows=(window,) * config.num_hidden_layers,
        activation=config.hidden_act,
        gated=True,
        rms_norm=True,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        init_std=config.initializer_range,
        frozen_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    )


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


def describe(config: Any) -> Architecture:
    bias = config.attention_bias
    return replace(llama_like(config), qkv_bias=bias, proj_bias=bias, mlp_bias=config.mlp_bias)


FAMILY = Family(
    describe, FIELDS | {"attention_bias", "mlp_bias"}, MODULES, irrelevant=frozenset({"pretraining_tp"})
)
