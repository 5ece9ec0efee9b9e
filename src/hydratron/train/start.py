"""Where a start begins: what its folder holds, and whether anything is left to do."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydratron.checkpoint.load import newest_sound
from hydratron.data import Corpus, Stream
from hydratron.data.legacy import began_as_legacy
from hydratron.engine.devices import choose_precision
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.metrics import jsonl
from hydratron.run import checkpoints
from hydratron.run.folder import RunFolder
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.resume import (
    FIX,
    amendments,
    check_continuation,
    check_same_model,
    kept_precision,
    unused_changes,
)
from hydratron.train.divergence import check_result
from hydratron.train.downloads import fetch_once
from hydratron.train.inputs import RunInputs, find_inputs, identity, model_folder, saved_identity
from hydratron.train.legacy import NOTICE, legacy_sibling, with_legacy_evaluation, with_legacy_rope
from hydratron.train.logs import LogFile
from hydratron.train.monitor import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """A job, checked against what its folder holds."""

    job: TrainingJob  # with trainer.epochs turned into steps
    inputs: RunInputs
    corpus: Corpus
    progress: Progress
    record: dict[str, Any]  # run.json
    checkpoint: Path | None
    state: dict[str, Any]  # the checkpoint's; empty without one
    precision: str  # as asked, or as `auto` chooses now or chose before
    changes: dict[str, str]  # of the config, since then
    damaged: dict[Path, str]  # newer checkpoints, and what is wrong with them
    amendments: tuple[str, ...]  # the changes, over all starts, that alter the result


def find_start(job: TrainingJob, ranks: Ranks, stack: ExitStack) -> Start:
    cfg, folder = job.cfg, RunFolder(job.run_dir)
    record = ranks.from_first(folder.read_record)
    checkpoint, damaged = newest_sound(folder.checkpoints, ranks)
    state = checkpoints.read_state(checkpoint) if checkpoint else {}
    progress = Progress(**state.get("progress", {}))
    precedent = state or legacy_sibling(job)
    if precedent and began_as_legacy(precedent["data"]):
        cfg = with_legacy_rope(with_legacy_evaluation(job, precedent), precedent)
        log.info(NOTICE)
    fetch = partial(fetch_once, ranks)
    inputs = find_inputs(cfg, job.model_folder or model_folder(cfg, job.run_dir, fetch), checkpoint, fetch)
    corpus = stack.enter_context(inputs.open_corpus(cfg, precedent.get("data")))
    if cfg.trainer.epochs:
        left = cfg.trainer.steps_for(corpus.epoch_rows(), progress.tokens // corpus.seq_len)
        cfg = cfg.with_trainer(steps=progress.step + left)
    if checkpoint:
        asked = identity(inputs.model, cfg)
        check_same_model(saved_identity(checkpoint), asked, "this run_dir holds another model", FIX)
    changes = check_continuation(state, cfg) if state else {}
    job, precision = replace(job, cfg=cfg), choose_precision(kept_precision(precedent, cfg), ranks.device)
    earlier = [start for start in record["starts"] if start["step"] < progress.step]
    amended = amendments([*earlier, {"step": progress.step, "config": cfg.stored()}])
    return Start(
        job, inputs, corpus, progress, record, checkpoint, state, precision, changes, damaged, amended
    )


def already_done(start: Start) -> Outcome | None:
    job, trainer, step = start.job, start.job.cfg.trainer, start.progress.step
    # A callback's decision to end the run holds until the callbacks change.
    ended = start.progress.ended_early and not any("callbacks." in key for key in start.changes)
    if not start.checkpoint or (step < trainer.last_step and not ended):
        return None
    finished, unused = step >= trainer.steps or ended, unused_changes(start.state, job.cfg, start.changes)
    # Its result must not pass for that of other data or settings.
    start.corpus.stream(1).load_state_dict(start.state["data"], exact=finished)
    if finished and unused:
        lines = [f"{key}: {change}" for key, change in unused.items()]
        problem = f"{job.run_dir} is at step {step} with nothing left to train, but it had other settings:"
        raise UserError("\n  ".join([problem, *lines]) + "\nRestore the old values, or name a new run_dir.")
    if finished:
        check_result(job.run_dir, step, start.progress.val_loss, start.state["guard"])
        length = "trainer.epochs" if trainer.epochs else "trainer.steps"
        advice = (
            " A callback ended it; change or remove that to go on." if ended else f" Raise {length} to go on."
        )
        advice = "" if job.group else advice  # in a sweep that would make a new job
        log.info("%s is already finished, at step %d.%s", job.run_dir, step, advice)
    else:
        log.info("%s is at step %d already. Raise or remove trainer.stop_at to go on.", job.run_dir, step)
        if unused:
            log.warning("Nothing was trained with the new %s.", ", ".join(unused))
    return Outcome(job.run_dir, step, start.progress.val_loss, finished, amendments=start.amendments)


def claim_folder(start: Start, stream: Stream, ranks: Ranks, log_file: LogFile) -> None:
    start.progress.elapsed_seconds = ranks.from_first(lambda: _rewind_folder(start, stream))
    log_file(RunFolder(start.job.run_dir).log)


def _rewind_folder(start: Start, stream: Stream) -> float:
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
