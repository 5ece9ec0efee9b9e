"""Random shapes and config fields for each native family."""

from hydratron.model.layers.mlp import ACTIVATIONS
from tests.support import SEQ_LEN, VOCAB

NEWER = """gemma2 gemma3_text gpt_oss deepseek_v3 glm4_moe qwen3_5_text qwen3_5_moe_text phi3 olmo2
    olmo3 smollm3 granite""".split()  # noqa: SIM905


def draw_rope(rng):
    kind = rng.choice(["default", "linear", "llama3", "yarn"])
    rope = {"rope_type": kind, "rope_theta": rng.choice([2.0, 50.0, 1e6])}
    if kind != "default":
        rope["factor"] = rng.choice([1.0, 2.5, 16.0])
    if kind in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = rng.choice([4, 16])
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": rng.choice([2.0, 4.0])}
    if kind == "yarn":
        rope |= rng.choice([{}, {"attention_factor": 0.7}, {"beta_fast": 4.0, "truncate": False}])
    return rope


def draw_model(rng, model_type):
    """Each size is as likely to be its smallest as anything else."""
    pick = rng.choice
    kv_heads, layers, window = pick([1, 1, 2, 3]), pick([1, 2, 3]), pick([1, 2, 7, SEQ_LEN - 1, SEQ_LEN, 99])
    heads, activation = kv_heads * pick([1, 2, 3, 4]), pick(ACTIVATIONS)
    fields = {"vocab_size": pick([VOCAB, 320, 513]), "tie_word_embeddings": pick([True, False])}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": pick([None, 0, 131, -1])}
    if model_type == "gpt2":
        fields |= {"n_embd": heads * pick([3, 4, 7]), "n_head": heads, "n_layer": layers}
        fields |= {"n_inner": pick([None, 1, 10]), "n_positions": pick([SEQ_LEN, 40])}
        return fields | {"activation_function": activation, "layer_norm_epsilon": pick([1e-5, 0.1])}
    fields |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    fields |= {"hidden_size": heads * pick([4, 6]), "intermediate_size": pick([1, 6, 17, 48])}
    fields |= {"hidden_act": activation, "rms_norm_eps": pick([1e-6, 0.1]), "rope_parameters": draw_rope(rng)}
    fields |= {"max_position_embeddings": pick([20, 64])}
    if model_type in NEWER:
        return draw_newer(rng, model_type, fields, window)
    if model_type in ("qwen3", "ministral") or pick([True, False]):
        # A norm over two values amplifies rounding beyond the tolerance, in transformers too.
        fields["head_dim"] = pick([6 if "qwen3" in model_type else 2, 4, 10])
    elif model_type == "mixtral" and fields["rope_parameters"]["rope_type"] == "yarn":
        fields["head_dim"] = fields["hidden_size"] // heads  # without which transformers cannot build it
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        fields["attention_bias"] = pick([True, False])
    if model_type == "llama":
        return fields | {"mlp_bias": pick([True, False])}
    fields["sliding_window"] = window if model_type == "ministral" else pick([None, window])
    if model_type.startswith("qwen"):
        fields["use_sliding_window"] = pick([True, True, False])
    if model_type in ("qwen2", "qwen3"):
        fields["max_window_layers"] = pick([0, 1, layers])
    if model_type == "ministral":
        fields["layer_types"] = rng.choices(["full_attention", "sliding_attention"], k=layers)
    if model_type in ("mixtral", "qwen3_moe"):
        experts = pick([1, 2, 3, 4])
        fields |= {"num_local_experts": experts, "num_experts_per_tok": pick([1, experts, -(-experts // 2)])}
    if model_type == "qwen3_moe":
        fields |= {"moe_intermediate_size": pick([1, 8, 9]), "norm_topk_prob": pick([True, False])}
        fields |= {"mlp_only_layers": pick([[], [0]]), "decoder_sparse_step": pick([1, 1, 2])}
    return fields


def draw_newer(rng, model_type, fields, window):
    pick, heads, layers = rng.choice, fields["num_attention_heads"], fields["num_hidden_layers"]

    def flags(*names):
        return {name: pick([True, False]) for name in names}

    def layer_types(other):
        return {"layer_types": rng.choices(["full_attention", other], k=layers)}

    fields |= {"head_dim": pick([4, 8, 12]), "intermediate_size": pick([6, 17, 48])}
    fields |= {} if model_type == "phi3" else flags("attention_bias")
    if model_type in ("gemma2", "gemma3_text", "gpt_oss", "olmo3", "smollm3"):
        fields |= layer_types("sliding_attention") | {"sliding_window": window}
    if model_type in ("gemma3_text", "olmo3"):
        fields["rope_parameters"] = {kind: draw_rope(rng) for kind in ("full_attention", "sliding_attention")}
    if model_type in ("glm4_moe", "phi3") or "qwen3_5" in model_type:
        fields["rope_parameters"]["partial_rotary_factor"] = pick([0.5, 1.0])
    if model_type in ("glm4_moe", "deepseek_v3"):
        groups = pick([1, 2, 3])
        fields |= {
            "n_group": groups,
            "topk_group": rng.randint(1, groups),
            "n_routed_experts": groups * pick([2, 4]),
        }
        fields |= {
            "num_experts_per_tok": pick([1, 2]),
            "n_shared_experts": pick([1, 3]),
            **flags("norm_topk_prob"),
        }
        fields |= {"moe_intermediate_size": pick([2, 9]), "first_k_dense_replace": pick([0, 1])}
        fields["routed_scaling_factor"] = pick([1.0, 2.5])
    if "qwen3_5" in model_type:
        keys = pick([1, 2, 4, 6])
        fields |= layer_types("linear_attention") | {"linear_conv_kernel_dim": pick([1, 2, 4])}
        fields |= {"linear_num_key_heads": keys, "linear_num_value_heads": keys * pick([1, 2, 3])}
        fields |= {"linear_key_head_dim": pick([3, 8]), "linear_value_head_dim": pick([4, 7])}
    if model_type.startswith("gemma"):
        fields["hidden_activation"] = fields.pop("hidden_act")
        fields |= {"query_pre_attn_scalar": pick([3, 16]), "final_logit_softcapping": pick([None, 1.5, 30.0])}
        fields["attn_logit_softcapping"] = pick([None, 0.7])
    match model_type:
        case "gpt_oss":
            fields |= {
                "num_local_experts": pick([2, 3, 4]),
                "num_experts_per_tok": 2,
                "swiglu_limit": pick([0.5, 7.0]),
            }
        case "qwen3_5_moe_text":
            fields |= {
                "num_experts": pick([2, 3, 4]),
                "num_experts_per_tok": 2,
                "moe_intermediate_size": pick([1, 8]),
            }
            fields["shared_expert_intermediate_size"] = pick([5, 12])
        case "deepseek_v3":
            fields |= {
                "q_lora_rank": pick([None, 7]),
                "kv_lora_rank": pick([5, 16]),
                "num_key_value_heads": heads,
            }
            fields |= {"qk_rope_head_dim": fields.pop("head_dim"), "qk_nope_head_dim": pick([3, 8])}
            fields |= {"v_head_dim": pick([3, 16, 24]), **flags("rope_interleave")}
            if fields["rope_parameters"]["rope_type"] == "yarn":
                fields["rope_parameters"] |= {"mscale": pick([1.0, 0.7]), "mscale_all_dim": 1.0}
        case "glm4_moe":
            fields |= flags("use_qk_norm")
        case "phi3":
            share, size = fields["rope_parameters"]["partial_rotary_factor"], fields.pop("head_dim")
            factors = {
                name: [rng.uniform(1, 4) for _ in range(int(size * share) // 2)]
                for name in ("short_factor", "long_factor")
            }
            rope = pick([{"rope_type": "default"}, {"rope_type": "longrope", **factors}])
            fields |= {"rope_parameters": rope | {"rope_theta": 50.0, "partial_rotary_factor": share}}
            fields |= {"hidden_size": heads * size, "sliding_window": pick([None, window])}
            fields["original_max_position_embeddings"] = pick([8, 20])
        case "smollm3":
            fields |= {
                "use_sliding_window": True,
                "no_rope_layers": rng.choices([0, 1], k=layers),
                **flags("mlp_bias"),
            }
        case "granite":
            factors = (
                "embedding_multiplier",
                "attention_multiplier",
                "residual_multiplier",
                "logits_scaling",
            )
            fields |= {name: pick([0.3, 1.0, 2.0]) for name in factors} | flags("mlp_bias")
    return fields
