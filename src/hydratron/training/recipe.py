"""What each rank does: prepare the process, check the job, build it, and fit.

Everything that can refuse the job comes before `claim_folder`, the first write to the run's folder.
"""

import logging
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch
from megatron.core import parallel_state as mpu

from hydratron.checkpoint import folder as folders
from hydratron.checkpoint.load import load, newest_sound
from hydratron.checkpoint.model_files import model_files
from hydratron.checkpoint.save import Saver
from hydratron.config.layout import choose_layout
from hydratron.engine.ranks import Ranks, split_into_groups
from hydratron.errors import UserError
from hydratron.metrics.clocks import CudaClock, HostClock
from hydratron.metrics.timers import Timers
from hydratron.training.beginning import already_done, claim_folder, set_first_weights
from hydratron.training.ingredients import gather_ingredients, model_folder
from hydratron.training.introduction import introduce, workload
from hydratron.training.job import Job, Outcome
from hydratron.training.learner import Learner
from hydratron.training.logs import logging_as
from hydratron.training.loop import Loop
from hydratron.training.monitor import Monitor, Progress
from hydratron.training.resume import check_continuation, log_changes, recalling_last_start
from hydratron.training.run_folder import RunFolder
from hydratron.training.stopping import StopRequest, watchdog
from hydratron.waiting import announced

log = logging.getLogger(__name__)

MEMORY_FIX = (
    "Lower trainer.micro_batch, or set trainer.recompute=true or distributed.zero=true. "
    "`hydratron plan --gpu TYPE` with the same overrides lists the layouts that fit."
)


def train(job: Job, ranks: Ranks, stop: StopRequest) -> Outcome:
    # Ranks that were started from outside each made up their own default folder.
    job = replace(job, run_dir=ranks.from_first(lambda: job.run_dir))
    with ExitStack() as stack:
        open_log = stack.enter_context(logging_as(ranks.rank))
        try:
            ranks.from_first(lambda: stack.enter_context(RunFolder(job.run_dir).locked()))
            with recalling_last_start(job):
                loop = _build(job, ranks, stop, stack, open_log)
            return loop if isinstance(loop, Outcome) else _fit(loop)
        except Exception as error:
            log.debug("failed: %s", error if isinstance(error, UserError) else traceback.format_exc())
            if isinstance(error, torch.OutOfMemoryError):
                raise UserError(f"rank {ranks.rank}: {error}\n{MEMORY_FIX}") from None
            raise


def _build(
    job: Job, ranks: Ranks, stop: StopRequest, stack: ExitStack, open_log: Callable[[Path], None]
) -> Loop | Outcome:
    cfg, folder = job.cfg, RunFolder(job.run_dir)
    record = ranks.from_first(folder.read_record)
    checkpoint, damaged = newest_sound(folder.checkpoints, ranks)
    state = folders.read_state(checkpoint) if checkpoint else None
    parts = gather_ingredients(cfg, model_folder(cfg, job.run_dir), checkpoint)
    corpus = stack.enter_context(parts.open_corpus(cfg))
    progress = Progress(**state["progress"]) if state else Progress()
    if cfg.trainer.epochs:
        left = cfg.trainer.steps_for(corpus.epoch_rows(), progress.tokens // corpus.seq_len)
        cfg = cfg.with_trainer(steps=progress.step + left)
        job = replace(job, cfg=cfg)
    changes = check_continuation(state, cfg, parts.model.identity()) if state else {}
    if state and (outcome := already_done(job, progress, changes)):
        return outcome

    layout = choose_layout(cfg, parts.model.shape, ranks.world, corpus.seq_len)
    split_into_groups(layout, ranks)
    stream = corpus.stream(cfg.trainer.global_batch, mpu.get_data_parallel_rank(), layout.dp)
    if state:
        stream.load_state_dict(state["data"])
    if cfg.trainer.steps:
        stream.wait_for_rows()
    next(corpus.validation(1), None)  # a bad validation file should not wait for the first evaluation
    clock = CudaClock() if ranks.device.type == "cuda" else HostClock()
    timers = Timers(cfg.timers.level, clock, sections=cfg.timers.sections and ranks.rank == 0)
    learner = Learner(cfg, parts.model, layout, corpus.seq_len, ranks, timers)
    introduce(job, parts, layout, learner, corpus.seq_len, ranks)
    if checkpoint and state:
        load(checkpoint, learner.optimizer.slots, with_moments=progress.step > 0)
        learner.optimizer.guard.load_state_dict(state["guard"])
        log_changes(checkpoint, changes)
    else:
        with announced("setting the first weights"):
            set_first_weights(cfg, parts, learner, ranks)

    start = {"step": progress.step, "config": cfg.stored(), "data": stream.state_dict()}
    resumed_step = progress.step if state else None
    elapsed = ranks.from_first(lambda: claim_folder(job, record, start, damaged, resumed_step))
    progress.elapsed_seconds = max(progress.elapsed_seconds, elapsed)
    open_log(folder.log)

    files = {}
    if ranks.rank == 0:
        files = model_files(parts.model.config, parts.tokenizer, parts.source, corpus.stop_tokens)
    saver = Saver(
        folder.checkpoints, cfg.checkpoint.keep, ranks, learner.optimizer.slots, parts.model.arch, files
    )
    work = workload(cfg, parts, corpus.seq_len, learner.precision, ranks.device)
    monitor = Monitor(job, record["id"], ranks, timers, work, progress)
    stack.push(lambda kind, *_: monitor.close(failed=kind is not None))
    fixed = {"run_id": record["id"], "config": cfg.stored(), "model": parts.model.identity()}
    fixed["precision"] = learner.precision
    return Loop(job, ranks, timers, corpus, stream, learner, saver, monitor, progress, stop, fixed)


def _fit(loop: Loop) -> Outcome:
    loop.stop.waits_for_step = True
    with watchdog(loop.timers, loop.job.cfg.distributed.timeout, loop.ranks.rank):
        try:
            return loop.fit()
        except UserError:
            with suppress(Exception):
                loop.saver.wait()  # a checkpoint on its way is still good
            raise
