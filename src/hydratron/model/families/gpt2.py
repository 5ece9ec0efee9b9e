"""GPT-2: learned positions, layer norms, biases everywhere and an MLP without a gate."""

from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family

LAYER = "transformer.h.{layer}."


def describe(config: Any) -> Architecture:
    if config.n_embd % config.n_head:
        raise UserError(f"n_head={config.n_head} does not divide n_embd={config.n_embd}")
    return Architecture(
        vocab=config.vocab_size,
        hidden=config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        ffn=config.n_inner or 4 * config.n_embd,
        max_positions=config.n_positions,
        rope=None,
        windows=(None,) * config.n_layer,
        activation=config.activation_function,
        gated=False,
        rms_norm=False,
        norm_eps=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        init_std=config.initializer_range,
        qkv_bias=True,
        proj_bias=True,
        mlp_bias=True,
    )


FAMILY = Family(
    describe,
    frozenset(
        {"vocab_size", "n_embd", "n_layer", "n_head", "n_inner", "n_positions", "activation_function"}
        | {"layer_norm_epsilon", "tie_word_embeddings", "initializer_range"}
    ),
    {
        "embedding": ("transformer.wte",),
        "positions": ("transformer.wpe",),
        "attention_norm": (LAYER + "ln_1",),
        "qkv": (LAYER + "attn.c_attn",),
        "proj": (LAYER + "attn.c_proj",),
        "mlp_norm": (LAYER + "ln_2",),
        "fc1": (LAYER + "mlp.c_fc",),
        "fc2": (LAYER + "mlp.c_proj",),
        "final_norm": ("transformer.ln_f",),
        "output": ("lm_head",),
    },
    transposed=frozenset({"qkv", "proj", "fc1", "fc2"}),
    irrelevant=frozenset(
        {"summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"}
        | {"reorder_and_upcast_attn"}  # SDPA always keeps its scores in fp32
    ),
)
