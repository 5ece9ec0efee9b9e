"""What each rank does: prepare the process, check the job, build it, and fit.

Everything that can refuse the job comes before `claim_folder`, the first lasting write to the run's folder.
"""

import logging
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch
from megatron.core import parallel_state as mpu

from hydratron.checkpoint.model_files import model_files
from hydratron.checkpoint.retention import Retention
from hydratron.checkpoint.save import Saver
from hydratron.config.layout import choose_layout
from hydratron.engine.ranks import Ranks, split_into_groups
from hydratron.errors import UserError
from hydratron.metrics.clocks import CudaClock, HostClock
from hydratron.metrics.timers import Timers
from hydratron.run.checkpoints import MODEL_FILES
from hydratron.run.folder import RunFolder
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.resume import recalling_last_start
from hydratron.run.stopping import StopRequest
from hydratron.train.logs import logging_as
from hydratron.train.monitor import Monitor
from hydratron.train.overview import log_overview, workload
from hydratron.train.start import (
    Start,
    already_done,
    claim_folder,
    find_start,
    open_stream,
    read_validation,
    set_weights,
)
from hydratron.train.step import TrainStep
from hydratron.train.trainer import Trainer, count_saves
from hydratron.train.watchdog import watchdog

log = logging.getLogger(__name__)

MEMORY_FIX = (
    "Lower trainer.micro_batch, or set trainer.recompute=true or distributed.zero=true. "
    "`hydratron plan --gpu TYPE` with the same overrides lists the layouts that fit."
)


def train(job: TrainingJob, ranks: Ranks, stop: StopRequest) -> Outcome:
    # Ranks that were started from outside each made up their own default folder.
    job = replace(job, run_dir=ranks.from_first(lambda: job.run_dir))
    with ExitStack() as stack:
        open_log = stack.enter_context(logging_as(ranks.rank))
        try:
            ranks.from_first(lambda: stack.enter_context(RunFolder(job.run_dir).locked()))
            with recalling_last_start(job):
                start = find_start(job, ranks, stack)
                if outcome := already_done(start):
                    return outcome
                loop = _build(start, ranks, stop, open_log)
            stack.push(lambda kind, *_: loop.monitor.close(failed=kind is not None))
            return replace(_fit(loop), amendments=start.amendments)
        except Exception as error:
            log.debug("failed: %s", error if isinstance(error, UserError) else traceback.format_exc())
            if isinstance(error, torch.OutOfMemoryError):
                raise UserError(f"rank {ranks.rank}: {error}\n{MEMORY_FIX}") from None
            raise


def _build(start: Start, ranks: Ranks, stop: StopRequest, open_log: Callable[[Path], None]) -> Trainer:
    job, cfg, inputs, corpus = start.job, start.job.cfg, start.inputs, start.corpus
    layout = choose_layout(cfg, inputs.model.shape, ranks.world, corpus.seq_len)
    split_into_groups(layout, ranks)
    place = mpu.get_data_parallel_rank(), layout.dp
    stream, validation = open_stream(start, *place), read_validation(start, *place)
    clock = CudaClock() if ranks.device.type == "cuda" else HostClock()
    timers = Timers(cfg.timers.level, clock, sections=cfg.timers.sections and ranks.rank == 0)
    learner = TrainStep(
        cfg.with_trainer(precision=start.precision), inputs.model, layout, corpus.seq_len, ranks, timers
    )
    log_overview(job, inputs, layout, learner, corpus.seq_len, ranks)
    set_weights(start, learner.optimizer, ranks)
    files = {}
    if ranks.rank == 0:
        # A checkpoint's files also know the stop tokens of conversations that are now paused.
        source = start.checkpoint / MODEL_FILES if start.checkpoint else inputs.source
        files = model_files(inputs.model.config, inputs.tokenizer, source, corpus.stop_tokens)

    folder, progress, run_id = RunFolder(job.run_dir), start.progress, start.record["id"]
    retention = Retention(folder.checkpoints, run_id, cfg.checkpoint.keep, "checkpoint.keep" in job.typed)
    saver = Saver(retention, ranks, learner.optimizer.slots, inputs.model.arch, files)
    saver.check_room(count_saves(cfg, progress.step), with_optimizer=cfg.trainer.steps > 0)
    progress.elapsed_seconds = ranks.from_first(lambda: claim_folder(start, stream))
    open_log(folder.log)
    work = workload(cfg, inputs, corpus.seq_len, learner.precision, ranks.device)
    monitor = Monitor(job, run_id, ranks, timers, work, progress)
    fixed = {"run_id": run_id, "config": cfg.stored(), "model": inputs.model.identity()}
    fixed["precision"] = learner.precision
    return Trainer(job, ranks, timers, stream, validation, learner, saver, monitor, progress, stop, fixed)


def _fit(loop: Trainer) -> Outcome:
    loop.stop.waits_for_step = True
    with watchdog(loop.timers, loop.job.cfg.distributed.timeout, loop.ranks.rank):
        try:
            return loop.fit()
        except UserError:
            with suppress(Exception):
                loop.saver.wait()  # a checkpoint on its way is still good
            raise
