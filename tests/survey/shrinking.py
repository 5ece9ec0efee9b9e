"""A small config for any of transformers' model types, made from its default one."""

import json
import re

from transformers import CONFIG_MAPPING

from tests.support import VOCAB

LAYERS, HEADS, HEAD_DIM = 4, 4, 16
HIDDEN = HEADS * HEAD_DIM
# The first pattern that matches the whole name of a whole number decides.
SIZES = {
    r"vocab_size(_per_layer_input)?|(unpadded|decoder)_vocab_size": VOCAB,
    r"encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCAB,
    r"(\w+_)?(hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|num_blocks)|depth": LAYERS,
    r"indexer_kv_heads": 1,
    r"(mamba_)?expand": 1,
    r"index_topk|indexer_budget": 24,
    r"linear_num_(key_)?heads|(swa_)?num_(global_)?key_value_heads|kv_n_heads": 2,
    r"(\w+_)?(heads|n_head)": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"(\w+_)?(head_dim|head_size|d_head)|kv_channels|mamba_headdim": HEAD_DIM,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|ffn_hidden_size|ff_dim|dim_ff|d_inner|n_inner|dff)": 48,
    r"(\w+_)?hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_(size|dim)": HIDDEN,
    r"word_embed_proj_dim|lru_width|mamba_d_ssm|adapter_(in_dim|out_dim|input_size)": HIDDEN,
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
# These are set even where the default is null.
_NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
# What a type needs beside that.
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_INDEXER = {"indexer_budget": 24, "indexer_compress_ratio": 4, "indexer_head_dim": 16, "indexer_kv_heads": 1}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 2 * HIDDEN}
_ZAMBA |= {"attention_head_dim": 2 * HEAD_DIM, "num_key_value_heads": HEADS}
_GEMMA4 = {"per_layer_config": {number: {"head_dim": 32} for number in "13"}, "num_kv_shared_layers": 2}
RECIPES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "dots3_note_text": {"per_layer_config": {"1": {"kv_lora_rank": 24}}, "head_dim": 16}
    | {
        "rope_parameters": {
            kind: _ROPE | {"partial_rotary_factor": 0.5}
            for kind in ("indexed_attention", "sliding_attention")
        }
    },
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 48},
    "gemma4_text": _GEMMA4
    | {"final_logit_softcapping": 2.0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4,
    "kolibri1_1": {
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 2, 1],
        "index_compression": 4,
        "index_num_heads": 2,
    }
    | {"index_num_local_tokens": 4, "index_num_sink_tokens": 4, "index_pool_size": 48},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": _INDEXER
    | {
        "indexer_n_heads": 2,
        "eos_token_id": 9,
        "ple_layer_ids": [1],
        "ple_embed_dim": 64,
        "split_ngram_parts": 2,
    },
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [8, 16], "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(fields):
    depth = fields.get("num_hidden_layers") or fields.get("num_layers")
    return {name: _small(name, value, depth) for name, value in fields.items()}


def _small(name, value, depth):
    if name == "per_layer_config" and value:
        return {number: shrunk(each) for number, each in value.items() if int(number) < LAYERS}
    if isinstance(value, dict):
        return value if "rope" in name else shrunk(value)
    if isinstance(value, list) and len(value) == depth:  # keep each kind of layer, and the first and the last
        kinds = [value[0], *(each for n, each in enumerate(value) if each not in value[:n] and n)]
        return (kinds * LAYERS)[: LAYERS - 1] + value[-1:]
    if isinstance(value, list) and name.endswith("token_id"):
        return 1
    if (value is None and re.fullmatch(_NEEDED, name)) or (type(value) is int and value > 0):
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
    return fields | {"model_type": model_type}
