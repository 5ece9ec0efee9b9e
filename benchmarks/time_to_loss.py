"""Wall time to the validation loss that a tuned transformers Trainer reaches, from scratch on real text.

    python -m benchmarks.time_to_loss [--text FILE] [--plot docs/time_to_loss.png]

Every side gets the same architecture, tokenizer, text, batch and kind of schedule, and three learning rates
to try. The target is the Trainer's mean final loss over three seeds. A schedule must end to pay off, so
Hydratron is timed on whole runs: the shortest found whose mean final loss is at or below the target.
Hydratron runs in its default precision, and the Trainer in the one that finishes sooner.
Times are those of whole commands, start-up and the final evaluation included.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.precision import default_precision, peer_precisions
from benchmarks.running import print_header, print_row, run_hydratron, run_peer, with_spread
from benchmarks.step_speed import write_model
from hydratron.config.compose import compose
from hydratron.data import Corpus, load_tokenizer

SEQ_LEN, BATCH, EVAL_BATCHES, SEEDS = 128, 16, 10, (0, 1, 2)
CLEARLY = 0.04  # a lead in loss that is worth trying a shorter run for
SIZES = {"1.0M": {}, "3.7M": {"hidden_size": 256, "intermediate_size": 768}}
RATES = {"1.0M": (1.5e-3, 3e-3, 6e-3), "3.7M": (1e-3, 2e-3, 4e-3)}
# Each side's rates as a multiple of those, and the length to sweep them at, in twentieths of the Trainer's.
SIDES = {"Trainer, AdamW": (1, 20), "Hydratron, AdamW": (1, 16), "Hydratron, Muon": (5, 10)}


def write_rows(data, steps, folder):
    """The Trainer is handed tokens, from the same stream that Hydratron reads."""
    tokenizer = load_tokenizer("demo")
    with Corpus(compose(data).data, tokenizer=tokenizer, vocab_size=len(tokenizer), seed=0) as corpus:
        batches = {"train": itertools.islice(corpus.stream(BATCH), steps)}
        batches["validation"] = corpus.validation(BATCH, max_batches=EVAL_BATCHES)
        for name, each in batches.items():
            np.save(folder / f"{name}.npy", np.concatenate([batch.tokens for batch in each]))
    return len(tokenizer)


def measure(size, data, steps, folder):
    """For each side: its precision, its rate, its steps and one result per seed."""
    write_model(folder, "tiny", SIZES[size] | {"vocab_size": write_rows(data, steps, folder)})

    @functools.cache
    def run_in(precision, side, lr, steps, seed):
        if side.startswith("Trainer"):
            rows = {"train": folder / "train.npy", "validation": folder / "validation.npy"}
            sizes = {"steps": steps, "batch": BATCH, "micro_batch": BATCH}
            result = run_peer("trainer", model=folder, **rows, **sizes, lr=lr, seed=seed, precision=precision)
        else:
            settings = f"""optim={side.split()[-1].lower()} optim.lr={lr} seed={seed} trainer.steps={steps}
                trainer.global_batch={BATCH} trainer.eval_every=null
                trainer.eval_batches={EVAL_BATCHES}""".split()
            result = run_hydratron(
                *data, *settings, *(f"model.config.{k}={v}" for k, v in SIZES[size].items())
            )
        print(
            f"{size} {side}, {precision}, lr {lr:g}, {steps} steps, seed {seed}:",
            f"{loss(result):.3f} in {result.seconds:.0f} s",
            flush=True,
        )
        return result

    found, target, rung = {}, None, steps // 20
    for side, (factor, rungs) in SIDES.items():
        length, precision = rungs * rung, default_precision()
        if side.startswith("Trainer"):
            trial = side, RATES[size][0], length, 0
            precision = min(peer_precisions(), key=lambda each: run_in(each, *trial).seconds)
        run = functools.partial(run_in, precision)
        lr = min((factor * rate for rate in RATES[size]), key=lambda lr: loss(run(side, lr, length, 0)))
        if target:  # one seed finds the neighbourhood
            while length > 2 * rung and loss(run(side, lr, length, 0)) <= target - CLEARLY:
                length -= 2 * rung
            while length < 2 * steps and loss(run(side, lr, length, 0)) > target:
                length += rung
        while True:
            results = [run(side, lr, length, seed) for seed in SEEDS]
            target = target or mean_loss(results)
            if mean_loss(results) <= target or length >= 2 * steps:
                break
            length += rung
        found[side] = precision, lr, length, results
    return found


def loss(result):
    return result.rows[-1]["val/loss"]


def mean_loss(results):
    return statistics.mean(map(loss, results))


def plot(by_size, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(by_size), 3.2), layout="constrained")
    for axes, (size, found) in zip(
        figure.subplots(1, len(by_size), squeeze=False)[0], by_size.items(), strict=True
    ):
        for side, (*_, steps, results) in found.items():
            axes.scatter(
                [each.seconds for each in results], list(map(loss, results)), label=f"{side}, {steps} steps"
            )
        axes.axhline(mean_loss(found["Trainer, AdamW"][-1]), color="grey", linestyle=":", label="target")
        axes.set(title=f"{size} parameters, a dot per seed", xlabel="seconds", ylabel="final validation loss")
        axes.set_xlim(left=0)
        axes.margins(y=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", help="anything that data=text reads; by default the demo corpus")
    parser.add_argument("--steps", type=int, default=200, help="the Trainer's")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    data = (
        ["data=text", f"data.path={Path(args.text).resolve()}", "data.val_fraction=0.03"] if args.text else []
    )
    by_size = {}
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            by_size[size] = measure(size, [*data, f"data.seq_len={SEQ_LEN}"], args.steps, Path(scratch))
    print_header(
        "model", "side", "precision", "rate", "steps", "loss", "seconds: median (range)", "times as fast"
    )
    for size, found in by_size.items():
        theirs = found["Trainer, AdamW"][-1]
        for side, (precision, lr, steps, results) in found.items():
            seconds = [each.seconds for each in results]
            ratio = statistics.median(each.seconds for each in theirs) / statistics.median(seconds)
            verdict = f"{ratio:.2f}" if mean_loss(results) <= mean_loss(theirs) else "target missed"
            print_row(
                size,
                side,
                precision,
                f"{lr:g}",
                steps,
                f"{mean_loss(results):.3f}",
                with_spread(seconds),
                verdict,
            )
    if args.plot:
        plot(by_size, args.plot)


if __name__ == "__main__":
    main()
