"""Supervised tokens per second in one epoch over conversations of uneven length.

python -m benchmarks.chat_speed [--conversations 64]
"""

import argparse
import json
import pydoc_data.topics
import random
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.peers.chat import encode
from benchmarks.running import print_header, print_row, run_hydratron, run_peer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, PEER_BATCH = 1024, 8


def conversations(count):
    """Log-normal lengths, like public instruction sets': medians of 20 words asked and 55 answered."""
    rng, words = random.Random(0), " ".join(pydoc_data.topics.topics.values()).split()
    words = [word for word in words if word.isalpha()]

    def text(mu):
        start = rng.randrange(len(words) - 400)
        return " ".join(words[start : start + 1 + min(400, int(rng.lognormvariate(mu, 0.9)))])

    return [
        [{"role": "user", "content": text(3)}, {"role": "assistant", "content": text(4)}]
        for _ in range(count)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=64)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    args = parser.parse_args()
    chats, tokenizer = conversations(args.conversations), AutoTokenizer.from_pretrained(MODEL)
    labels = [label for chat in chats for label in encode(tokenizer, chat)["labels"]]
    supervised = sum(label >= 0 for label in labels)
    print(f"{len(chats)} conversations, {len(labels):,} tokens, {supervised:,} of them supervised")
    print_header("side", "steps", "supervised tokens/s", "Hydratron's ratio", "peak GB")
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "chats.jsonl")).write_text(
            "".join(json.dumps({"messages": c}) + "\n" for c in chats)
        )
        data = f"data.path={path}", f"data.seq_len={SEQ_LEN}", "data.val_fraction=0", "data.too_long=error"
        trainer = "trainer.epochs=1", "trainer.global_batch=1", "trainer.log_every=1"
        peer = {"model": MODEL, "train": path, "precision": args.precision, "batch": PEER_BATCH}
        sides = {
            "Hydratron": lambda: run_hydratron(
                "+experiment=smollm2_chat", *data, *trainer, f"trainer.precision={args.precision}"
            ),
            "Trainer, padded": lambda: run_peer("chat", **peer),
            "SFTTrainer, grouped by length": lambda: run_peer("chat", **peer, trl=True, by_length=True),
            "SFTTrainer, one at a time": lambda: run_peer("chat", **peer | {"batch": 1}, trl=True),
        }
        rates = []
        for name, side in sides.items():
            result = side()
            rates.append(supervised / sum(1 / rate for rate in result.tokens_per_s(1, warm_up=0)))
            print_row(
                name,
                len(result.rows),
                f"{rates[-1]:,.0f}",
                f"{rates[0] / rates[-1]:.2f}",
                f"{result.peak_bytes / 1e9:.1f}",
            )


if __name__ == "__main__":
    main()
