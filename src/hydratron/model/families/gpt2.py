"""GPT-2: learned positions, layer norms, biases everywhere and an MLP without a gate."""

from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family
from hydratron.model.layers import Layer
from hydratron.model.layers.attention import Attention
from hydratron.model.layers.mlp import Mlp
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming

LAYER = "transformer.h.{layer}."
MODULES = {
    "embedding": ("transformer.wte",),
    "positions": ("transformer.wpe",),
    "attention_norm": (LAYER + "ln_1",),
    "attention": (LAYER + "attn",),
    "qkv": (LAYER + "attn.c_attn",),
    "proj": (LAYER + "attn.c_proj",),
    "mlp_norm": (LAYER + "ln_2",),
    "mlp": (LAYER + "mlp",),
    "fc1": (LAYER + "mlp.c_fc",),
    "fc2": (LAYER + "mlp.c_proj",),
    "final_norm": ("transformer.ln_f",),
    "output": ("lm_head",),
}


def describe(config: Any) -> Architecture:
    if config.n_embd % config.n_head:
        raise UserError(f"n_head={config.n_head} does not divide n_embd={config.n_embd}")
    hidden, heads = config.n_embd, config.n_head
    norm = Norm(hidden, config.layer_norm_epsilon, rms=False)
    attention = Attention(hidden, heads, heads, hidden // heads, rotary=False, qkv_bias=True, proj_bias=True)
    mlp = Mlp(hidden, config.n_inner or 4 * hidden, config.activation_function, gated=False, bias=True)
    return Architecture(
        vocab=config.vocab_size,
        hidden=hidden,
        layers=(Layer(norm, attention, norm, mlp),) * config.n_layer,
        final_norm=norm,
        max_positions=config.n_positions,
        position_limit=config.n_positions,
        rope=None,
        rotary_dim=0,
        tied=config.tie_word_embeddings,
        init_std=config.initializer_range,
    )


FAMILY = Family(
    describe,
    frozenset(
        {"vocab_size", "n_embd", "n_layer", "n_head", "n_inner", "n_positions", "activation_function"}
        | {"layer_norm_epsilon", "tie_word_embeddings", "initializer_range"}
    ),
    Naming(MODULES, transposed=frozenset({"qkv", "proj", "fc1", "fc2"})),
    irrelevant=frozenset(
        {"summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"}
        | {"reorder_and_upcast_attn"}  # SDPA always keeps its scores in fp32
    ),
)
