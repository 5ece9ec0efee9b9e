"""A small config for any of transformers' model types, made from its default one."""

import json
import re

from transformers import CONFIG_MAPPING

from tests.support import VOCAB

LAYERS, HEADS, HEAD_DIM = 4, 4, 16
HIDDEN = HEADS * HEAD_DIM
# The first pattern that matches the whole name of a whole number decides.
SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": VOCAB,
    r"(\w+_)?(hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|num_blocks)|depth": LAYERS,
    r"linear_num_(key_)?heads|(swa_)?num_(global_)?key_value_heads|kv_n_heads": 2,
    r"(\w+_)?(heads|n_head)": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"(\w+_)?(head_dim|head_size|d_head)|kv_channels": HEAD_DIM,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|ffn_hidden_size|ff_dim|dim_ff|d_inner|n_inner|dff)": 48,
    r"(\w+_)?hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": HIDDEN,
    r"\w*_rank|\w*d_state|(ssm_)?state_size": 16,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_shared_experts|(moe_)?num_shared_experts|n_groups?|topk_group|mamba_n_groups|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"\w*(num|n)_\w*experts|zero_expert_num": 4,
    r"(sliding_)?window(_size)?|attention_window_size|attention_chunk_size|floor_scale": 11,
    r"\w*chunk_size": 16,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 128,
    r"pad_token_id|pad_index": 0,
    r"\w*token_(id|index)": 1,
}
# What a type needs beside that.
RECIPES = {}


def shrunk(fields):
    depth = fields.get("num_hidden_layers") or fields.get("num_layers")
    return {name: _small(name, value, depth) for name, value in fields.items()}


def _small(name, value, depth):
    if isinstance(value, dict):
        return value if "rope" in name else shrunk(value)
    if isinstance(value, list) and len(value) == depth:  # keep each kind of layer, and the first and the last
        kinds = [value[0], *(each for n, each in enumerate(value) if each not in value[:n] and n)]
        return (kinds * LAYERS)[: LAYERS - 1] + value[-1:]
    if isinstance(value, list) and name.endswith("token_id"):
        return 1
    if type(value) is int and value > 0:
        return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return value


def small_fields(model_type):
    fields = shrunk(json.loads(CONFIG_MAPPING[model_type]().to_json_string(use_diff=False)))
    text = fields.get("text_config") or fields
    text |= {
        name: value
        for name, value in {"is_decoder": True, "is_encoder_decoder": False}.items()
        if name in text
    }
    if "kv_lora_rank" in text:
        text |= {"num_key_value_heads": HEADS, "head_dim": 8, "qk_head_dim": 16}
    text |= RECIPES.get(text.get("model_type"), {})
    return fields | RECIPES.get(f"{model_type}/", {}) | {"model_type": model_type}
