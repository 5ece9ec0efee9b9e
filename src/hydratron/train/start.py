"""Where a start begins: what its folder holds, whether anything is left to do, and with which weights."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydratron.checkpoint.load import damage, load, newest_sound
from hydratron.config.compose import differences
from hydratron.data import Batch, Corpus, Stream
from hydratron.data.legacy import began_as_legacy
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.metrics import jsonl
from hydratron.model.description import fetch
from hydratron.model.overrides import WINDOW_FIELDS
from hydratron.model.weights import WEIGHT_FILES, pretrained_weights, random_weights
from hydratron.optim.optimizer import Optimizer
from hydratron.run import checkpoints
from hydratron.run.folder import RunFolder
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.resume import (
    amendments,
    check_continuation,
    check_same_model,
    kept_precision,
    log_changes,
    unused_changes,
)
from hydratron.train.divergence import check_result
from hydratron.train.inputs import RunInputs, find_inputs, model_folder
from hydratron.train.legacy import NOTICE, legacy_sibling, with_legacy_evaluation
from hydratron.train.monitor import Progress
from hydratron.waiting import announced

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    job: TrainingJob  # with trainer.epochs turned into steps
    inputs: RunInputs
    corpus: Corpus
    progress: Progress
    record: dict[str, Any]  # run.json
    checkpoint: Path | None
    state: dict[str, Any]  # the checkpoint's; empty without one
    precision: str  # as asked, or as `auto` chose before
    changes: dict[str, str]  # of the config, since then
    damaged: dict[Path, str]  # newer checkpoints, and what is wrong with them

    @property
    def amendments(self) -> tuple[str, ...]:
        step = self.progress.step
        earlier = [start for start in self.record["starts"] if start["step"] < step]
        return amendments([*earlier, {"step": step, "config": self.job.cfg.stored()}])


def find_start(job: TrainingJob, ranks: Ranks, stack: ExitStack) -> Start:
    cfg, folder = job.cfg, RunFolder(job.run_dir)
    record = ranks.from_first(folder.read_record)
    checkpoint, damaged = newest_sound(folder.checkpoints, ranks)
    state = checkpoints.read_state(checkpoint) if checkpoint else {}
    progress = Progress(**state.get("progress", {}))
    precedent = state or legacy_sibling(job)
    if precedent and began_as_legacy(precedent["data"]):
        cfg = with_legacy_evaluation(job, precedent)
        log.info(NOTICE)
    inputs = find_inputs(cfg, model_folder(cfg, job.run_dir), checkpoint)
    corpus = stack.enter_context(inputs.open_corpus(cfg, precedent.get("data")))
    if cfg.trainer.epochs:
        left = cfg.trainer.steps_for(corpus.epoch_rows(), progress.tokens // corpus.seq_len)
        cfg = cfg.with_trainer(steps=progress.step + left)
    changes = check_continuation(state, cfg, inputs.model.identity()) if state else {}
    job, precision = replace(job, cfg=cfg), kept_precision(precedent, cfg)
    return Start(job, inputs, corpus, progress, record, checkpoint, state, precision, changes, damaged)


def already_done(start: Start) -> Outcome | None:
    job, trainer, step = start.job, start.job.cfg.trainer, start.progress.step
    if not start.checkpoint or step < trainer.last_step:
        return None
    finished, unused = step >= trainer.steps, unused_changes(start.state, job.cfg, start.changes)
    # Its result must not pass for that of other data or settings.
    start.corpus.stream(1).load_state_dict(start.state["data"], exact=finished)
    if finished and unused:
        lines = [f"{key}: {change}" for key, change in unused.items()]
        problem = f"{job.run_dir} is at step {step} with nothing left to train, but it had other settings:"
        raise UserError("\n  ".join([problem, *lines]) + "\nRestore the old values, or name a new run_dir.")
    if finished:
        check_result(job.run_dir, step, start.progress.val_loss, start.state["guard"])
        length = "trainer.epochs" if trainer.epochs else "trainer.steps"
        advice = "" if job.group else f" Raise {length} to go on."  # in a sweep that would make a new job
        log.info("%s is already finished, at step %d.%s", job.run_dir, step, advice)
    else:
        log.info("%s is at step %d already. Raise or remove trainer.stop_at to go on.", job.run_dir, step)
        if unused:
            log.warning("Nothing was trained with the new %s.", ", ".join(unused))
    return Outcome(step, start.progress.val_loss, finished, amendments=start.amendments)


def open_stream(start: Start, dp_rank: int, dp: int) -> Stream:
    """A bad first shard is found here, before anything is built or written."""
    trainer = start.job.cfg.trainer
    stream = start.corpus.stream(trainer.global_batch, dp_rank, dp)
    if start.state:
        stream.load_state_dict(start.state["data"])
    if trainer.steps:
        stream.wait_for_rows()
    return stream


def read_validation(start: Start, dp_rank: int, dp: int) -> list[Batch]:
    """Once and beforehand, so that no evaluation can fail for its data."""
    trainer = start.job.cfg.trainer
    return list(start.corpus.validation(trainer.global_batch, dp_rank, dp, *trainer.eval_limits))


def set_weights(start: Start, optimizer: Optimizer, ranks: Ranks) -> None:
    cfg, model = start.job.cfg, start.inputs.model
    if start.checkpoint:
        load(start.checkpoint, optimizer.slots, with_moments=start.progress.step > 0)
        optimizer.guard.load_state_dict(start.state["guard"])
        log_changes(start.checkpoint, start.changes)
    elif cfg.checkpoint.init_from:
        folder = ranks.from_first(lambda: checkpoints.find_checkpoint(Path(str(cfg.checkpoint.init_from))))
        if problem := damage(folder, ranks):
            raise UserError(f"checkpoint.init_from: {folder} is damaged: {problem}")
        check_parent(folder, checkpoints.read_state(folder), start.job, model.identity())
        load(folder, optimizer.slots, with_moments=False)
    elif cfg.model.path and cfg.model.pretrained:
        with announced(f"loading the weights of {cfg.model.path}"):
            optimizer.fill(pretrained_weights(fetch(cfg.model.path, WEIGHT_FILES), model))
    else:
        with announced("drawing the first weights"):
            optimizer.fill(random_weights(model.arch, cfg.seed))


def claim_folder(start: Start, stream: Stream) -> float:
    """Bring the folder back to the step that training goes on from. Returns the seconds spent so far."""
    job, step, folder = start.job, start.progress.step, RunFolder(start.job.run_dir)
    for checkpoint, problem in start.damaged.items():
        aside = checkpoints.set_aside(checkpoint)
        log.warning("%s is damaged: %s. It is set aside as %s.", checkpoint.name, problem, aside.name)
    if start.record["starts"] and not start.checkpoint:
        log.warning("the previous start ended before its first checkpoint, so training begins at step 1")
    entry = {"step": step, "config": job.cfg.stored(), "data": stream.state_dict()}
    folder.record_start(start.record, entry, job.hydra_files)
    last_row = jsonl.rewind(folder.metrics, step if start.checkpoint else None)
    return max(start.progress.elapsed_seconds, last_row["perf/elapsed"] if last_row else 0.0)


def check_parent(folder: Path, state: dict[str, Any], job: TrainingJob, identity: dict[str, Any]) -> None:
    """`checkpoint.init_from` takes the same weights, with another context if the config says so."""
    old, fields, free = state["model"], job.cfg.model.config, []
    if old["rope"] and identity["rope"]:
        free.append("max_positions")
        # A step back is likelier an override of the parent's that was left out, unless it is typed.
        shortens = any(
            identity["rope"].get(key, 1) < old["rope"].get(key, 1) for key in ("rope_theta", "factor")
        )
        is_typed = any(key.startswith("model.config.rope_parameters") for key in job.typed)
        free += ["rope"] if is_typed or ("rope_parameters" in fields and not shortens) else []
    free += ["windows"] if WINDOW_FIELDS & fields.keys() else []
    fix = "Choose the model and tokenizer that it was trained with."
    check_same_model(state, identity | {key: old[key] for key in free}, f"{folder} holds another model", fix)
    log.info("starting from the weights of %s", folder)
    for key, change in differences(old, identity).items():
        log.warning("  changed %s: %s", key, change)
