"""hydratron batch: the samples behind a step, found by replaying the stream from the start before it."""

from pathlib import Path

from hydratron.config.schema import stored_config
from hydratron.data import describe
from hydratron.errors import UserError
from hydratron.run.checkpoints import list_checkpoints
from hydratron.run.folder import RunFolder
from hydratron.train.inputs import find_inputs, model_folder

PREVIEW = 300


def run(run_dir: Path, step: int, full: bool) -> None:
    folder = RunFolder(run_dir)
    starts = folder.read_record()["starts"]
    if not starts:
        raise UserError(f"{run_dir} is not a run's folder: it has no run.json")
    start = next((start for start in reversed(starts) if start["step"] < step), starts[0])
    cfg = stored_config(start["config"])
    if not start["step"] < step <= cfg.trainer.steps:
        raise UserError(f"this run has the steps {starts[0]['step'] + 1} to {cfg.trainer.steps}, not {step}")
    newest = next(iter(list_checkpoints(folder.checkpoints)), None)
    inputs = find_inputs(cfg, model_folder(cfg, run_dir), newest)
    with inputs.open_corpus(cfg, start["data"]) as corpus:
        stream = corpus.stream(cfg.trainer.global_batch)
        stream.load_state_dict(start["data"])
        stream.skip(step - 1 - start["step"])
        for sample in describe(stream, inputs.tokenizer):
            source = f" [{sample.source}]" if cfg.data.kind == "blend" else ""
            if not sample.conversations:
                print(f"sample {sample.index}{source}: {'; '.join(map(str, sample.origins))}")
                print(f"  {_shown(sample.tokens if sample.text is None else sample.text, full)}")
                continue
            print(f"sample {sample.index}{source}:")
            for origin, stretches in zip(sample.origins, sample.conversations, strict=True):
                print(f"  {origin}")
                for supervised, tokens in stretches:
                    text = _shown(inputs.tokenizer.decode(tokens), full)
                    print(f"    {'supervised' if supervised else 'context':<10} {len(tokens):>5}  {text}")


def _shown(value: str | list[int], full: bool) -> str:
    shown = repr(value)  # no raw terminal codes
    return shown if full or len(shown) <= PREVIEW else shown[:PREVIEW] + " ..."
