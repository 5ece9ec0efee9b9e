"""The Python API: train two runs, and read their metrics and models.

python examples/compare_optimizers.py outputs/comparison trainer.steps=100
"""

import sys

from hydratron import api


def main(folder: str, *overrides: str) -> None:
    for optimizer in "adamw", "muon":
        cfg = api.compose(
            "+experiment=tiny", *overrides, f"optim={optimizer}", f"run_dir={folder}/{optimizer}"
        )
        outcome = api.train(cfg)
        seconds = api.load_metrics(outcome.run_dir)[-1]["perf/elapsed"]
        model, tokenizer = api.load_model(outcome.run_dir), api.load_tokenizer(outcome.run_dir)
        ids = model.generate(**tokenizer("A function", return_tensors="pt"), max_new_tokens=12)
        print(f"{optimizer}: {outcome.val_loss:.3f} in {seconds:.0f} s. {tokenizer.decode(ids[0])!r}")


if __name__ == "__main__":  # each rank imports this file
    main(*sys.argv[1:])
