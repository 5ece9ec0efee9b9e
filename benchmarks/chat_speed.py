"""Supervised tokens per second in one epoch over conversations of uneven length.

Hydratron runs in its default precision, and each peer is reported in its faster one.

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
from benchmarks.precision import default_precision, peer_precisions
from benchmarks.running import print_header, print_row, run_hydratron, run_peer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 1024
PEERS = {
    "Trainer, one at a time": {"batch": 1},
    "Trainer, padded batches of 4": {"batch": 4},
    "SFTTrainer, one at a time": {"batch": 1, "trl": True},
    "SFTTrainer, batches of 4 grouped by length": {"batch": 4, "trl": True, "by_length": True},
}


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
    args = parser.parse_args()
    chats, tokenizer = conversations(args.conversations), AutoTokenizer.from_pretrained(MODEL)
    labels = [label for chat in chats for label in encode(tokenizer, chat)["labels"]]
    supervised = sum(label >= 0 for label in labels)
    print(f"{len(chats)} conversations, {len(labels):,} tokens, {supervised:,} of them supervised")
    print_header("side", "precision", "steps", "supervised tokens/s", "Hydratron's ratio", "peak GB")
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "chats.jsonl")).write_text(
            "".join(json.dumps({"messages": c}) + "\n" for c in chats)
        )
        data = f"data.path={path}", f"data.seq_len={SEQ_LEN}", "data.val_fraction=0"
        trainer = "trainer.epochs=1", "trainer.global_batch=1", "trainer.log_every=1"

        def rate(result):
            return supervised / sum(1 / each for each in result.tokens_per_s(1, warm_up=0))

        def show(side, precision, result):
            ratio, memory = f"{rate(ours) / rate(result):.2f}", f"{result.peak_bytes / 1e9:.1f}"
            print_row(side, precision, len(result.rows), f"{rate(result):,.0f}", ratio, memory)

        ours = run_hydratron("+experiment=smollm2_chat", *data, *trainer)
        show("Hydratron", default_precision(), ours)
        for side, options in PEERS.items():
            tried = {
                precision: run_peer("chat", model=MODEL, train=path, precision=precision, **options)
                for precision in peer_precisions()
            }
            show(side, *max(tried.items(), key=lambda item: rate(item[1])))


if __name__ == "__main__":
    main()
