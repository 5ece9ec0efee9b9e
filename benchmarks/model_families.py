"""Step speed and peak memory of each family on both backends, beside the transformers Trainer.

All sides use AdamW on the same model and rows. Hydratron runs in its default precision, and the Trainer is
reported in its faster one.

python -m benchmarks.model_families [gemma3_text qwen3_5_text ...]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.precision import peer_precisions
from benchmarks.running import print_header, print_row, run_hydratron, run_peer
from hydratron.model.families import NATIVE_TYPES

GPU = torch.cuda.is_available()
WARM_UP, STEPS = (3, 8) if GPU else (2, 4)
# About 40M dense parameters, and on a GPU 520M. The embedding has the share that it has in models below 1B.
WIDTH, HEAD, VOCAB = (2048, 128, 65536) if GPU else (512, 64, 32768)
HEADS, WINDOW, EXPERT = WIDTH // HEAD, 4 * HEAD, 3 * WIDTH // 8
DENSE = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 8}
DENSE |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS // 4, "head_dim": HEAD}
DENSE |= {"tie_word_embeddings": True, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": EXPERT, "num_experts_per_tok": 4}
SIGMOID = EXPERTS | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DELTA = {"linear_num_key_heads": HEADS // 2, "linear_num_value_heads": HEADS}
DELTA |= {"linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD}
LATENT = {
    "q_lora_rank": EXPERT,
    "kv_lora_rank": WIDTH // 4,
    "num_key_value_heads": HEADS,
    "head_dim": HEAD // 2,
}
LATENT |= {"qk_nope_head_dim": HEAD, "qk_rope_head_dim": HEAD // 2, "v_head_dim": HEAD}
CHANGES = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"num_experts": 16, "shared_expert_intermediate_size": EXPERT},
    "gemma3_text": {"sliding_window": WINDOW},
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": WIDTH // 2},
    "deepseek_v3": SIGMOID | LATENT,
    "glm4_moe": SIGMOID,
    "phi3": {},
    "olmo3": {"sliding_window": WINDOW},
    "smollm3": {},
    "granite": {},
    # These have no native layers.
    "gemma4_text": {"sliding_window": WINDOW, "global_head_dim": 2 * HEAD, "hidden_size_per_layer_input": 0},
    "lfm2": {"layer_types": (["conv"] * 3 + ["full_attention"]) * 2, "block_auto_adjust_ff_dim": False},
    "olmoe": {"num_experts": 16, "num_experts_per_tok": 4, "intermediate_size": EXPERT},
    "gpt_neox": {},
}


def measure(model_type, seq_len, batch, compiling, folder):
    """Each side's median tokens a second and peak bytes."""
    (folder / "config.json").write_text(json.dumps(DENSE | CHANGES[model_type] | {"model_type": model_type}))
    steps, train = WARM_UP + STEPS, folder / "train.npy"
    np.save(train, np.random.default_rng(0).integers(3, DENSE["vocab_size"], (steps * batch, seq_len)))

    def figures(run):
        return statistics.median(run.tokens_per_s(batch * seq_len, WARM_UP)), run.peak_bytes

    ours = f"""model=hf model.path={folder} model.pretrained=false data=tokens data.path={train} optim=adamw
        data.val_fraction=0 trainer.steps={steps} trainer.global_batch={batch} trainer.log_every=1""".split()
    theirs = {"model": folder, "train": train, "steps": steps, "batch": batch, "micro_batch": batch}
    tries = [
        {"precision": each, "compile": flag} for each in peer_precisions() for flag in {False, compiling}
    ]
    sides = {"Trainer": max(figures(run_peer("trainer", **theirs, **each)) for each in tries)}
    for backend in ["transformers", "native"][: 1 + (model_type in NATIVE_TYPES)]:
        sides[backend] = figures(run_hydratron(*ours, f"model.backend={backend}"))
    return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(CHANGES))
    parser.add_argument("--seq-len", type=int, default=2048 if GPU else 1024)
    parser.add_argument("--batch", type=int, default=8 if GPU else 2)
    parser.add_argument("--compile", action="store_true", help="the Trainer also tries torch.compile")
    args = parser.parse_args()
    print_header("`model_type`", "Trainer, tokens/s (GB)", "transformers backend (GB)", "native (GB)")
    for model_type in args.model_types:
        with tempfile.TemporaryDirectory() as scratch:
            (speed, peak), *ours = measure(
                model_type, args.seq_len, args.batch, args.compile, Path(scratch)
            ).values()
        cells = [f"{each / speed:.2f}x ({memory / 1e9:.2f})" for each, memory in ours]
        print_row(f"`{model_type}`", f"{speed:,.0f} ({peak / 1e9:.2f})", *cells, *[""] * (2 - len(cells)))


if __name__ == "__main__":
    main()
