"""What each rank does: prepare the process, check the job, build it, and fit.

Everything that can refuse the job comes before `_claim_folder`, the first write to the run's folder.
"""

import logging
import math
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from hydratron.checkpoint import folder as folders
from hydratron.checkpoint.load import damage, load, newest_sound
from hydratron.checkpoint.model_files import model_files
from hydratron.checkpoint.save import Saver
from hydratron.config.layout import Layout, choose_layout
from hydratron.config.schema import Config
from hydratron.engine.ranks import Ranks, split_into_groups
from hydratron.errors import UserError
from hydratron.metrics import jsonl
from hydratron.metrics.clocks import CudaClock, HostClock
from hydratron.metrics.devices import find_gpu
from hydratron.metrics.timers import Timers
from hydratron.model.description import dropout_fields, fetch
from hydratron.model.tensors import parameter_count
from hydratron.model.weights import WEIGHT_FILES, pretrained_weights, random_weights
from hydratron.training.ingredients import Ingredients, gather_ingredients, model_folder
from hydratron.training.job import Job, Outcome
from hydratron.training.learner import Learner
from hydratron.training.logs import logging_as
from hydratron.training.loop import Loop
from hydratron.training.monitor import Monitor, Progress, Workload
from hydratron.training.resume import check_continuation, check_same_model
from hydratron.training.run_folder import RunFolder
from hydratron.training.stopping import StopRequest, watchdog

log = logging.getLogger(__name__)


def train(job: Job, ranks: Ranks, stop: StopRequest) -> Outcome:
    # Ranks that were started from outside each made up their own default folder.
    job = replace(job, run_dir=ranks.from_first(lambda: job.run_dir))
    with ExitStack() as stack:
        open_log = stack.enter_context(logging_as(ranks.rank))
        try:
            ranks.from_first(lambda: stack.enter_context(RunFolder(job.run_dir).locked()))
            loop = _build(job, ranks, stop, stack, open_log)
            return loop if isinstance(loop, Outcome) else _fit(loop)
        except Exception as error:
            log.debug("failed: %s", error if isinstance(error, UserError) else traceback.format_exc())
            raise


def _build(
    job: Job, ranks: Ranks, stop: StopRequest, stack: ExitStack, open_log: Callable[[Path], None]
) -> Loop | Outcome:
    cfg, folder = job.cfg, RunFolder(job.run_dir)
    record = ranks.from_first(folder.read_record)
    checkpoint, damaged = newest_sound(folder.checkpoints, ranks)
    state = folders.read_state(checkpoint) if checkpoint else None
    parts = gather_ingredients(cfg, model_folder(cfg, job.run_dir))
    corpus = stack.enter_context(parts.open_corpus(cfg))
    progress = Progress(**state["progress"]) if state else Progress()
    if cfg.trainer.epochs:
        rows_left = (
            cfg.trainer.epochs * ranks.from_first(corpus.epoch_rows) - progress.tokens // corpus.seq_len
        )
        cfg = cfg.with_trainer(steps=progress.step + math.ceil(rows_left / cfg.trainer.global_batch))
        job = replace(job, cfg=cfg)
    changes = check_continuation(state, cfg, parts.model.identity()) if state else []
    if state and (outcome := _already_done(cfg, progress, job.run_dir)):
        return outcome

    layout = choose_layout(cfg, parts.model.shape, ranks.world, corpus.seq_len)
    split_into_groups(layout, ranks)
    stream = corpus.stream(cfg.trainer.global_batch, mpu.get_data_parallel_rank(), layout.dp)
    if state:
        stream.load_state_dict(state["data"])
    next(corpus.validation(1), None)  # a bad validation file should not wait for the first evaluation
    clock = CudaClock() if ranks.device.type == "cuda" else HostClock()
    timers = Timers(cfg.timers.level, clock, sections=cfg.timers.sections and ranks.rank == 0)
    learner = Learner(cfg, parts.model, layout, corpus.seq_len, ranks, timers)
    _introduce(job, parts, layout, learner, corpus.seq_len, ranks)
    if checkpoint and state:
        load(checkpoint, learner.optimizer.slots, with_moments=progress.step > 0)
        learner.optimizer.guard.load_state_dict(state["guard"])
        log.info("\n  changed ".join([f"continuing from {checkpoint.name}", *changes]))
    else:
        _set_first_weights(cfg, parts, learner, ranks)

    start = {"step": progress.step, "config": cfg.stored(), "data": stream.state_dict()}
    resumed_step = progress.step if state else None
    elapsed = ranks.from_first(lambda: _claim_folder(job, record, start, damaged, resumed_step))
    progress.elapsed_seconds = max(progress.elapsed_seconds, elapsed)
    open_log(folder.log)

    files = {}
    if ranks.rank == 0:
        files = model_files(parts.model.config, parts.tokenizer, parts.source, corpus.stop_tokens)
    saver = Saver(
        folder.checkpoints, cfg.checkpoint.keep, ranks, learner.optimizer.slots, parts.model.arch, files
    )
    workload = _workload(cfg, parts, corpus.seq_len, learner.precision, ranks.device)
    monitor = Monitor(job, record["id"], ranks, timers, workload, progress)
    stack.push(lambda kind, *_: monitor.close(failed=kind is not None))
    fixed = {"run_id": record["id"], "config": cfg.stored(), "model": parts.model.identity()}
    fixed["precision"] = learner.precision
    return Loop(job, ranks, timers, corpus, stream, learner, saver, monitor, progress, stop, fixed)


def _fit(loop: Loop) -> Outcome:
    with watchdog(loop.timers, loop.job.cfg.distributed.timeout, loop.ranks.rank):
        try:
            return loop.fit()
        except UserError:
            with suppress(Exception):
                loop.saver.wait()  # a checkpoint on its way is still good
            raise


def _already_done(cfg: Config, progress: Progress, run_dir: Path) -> Outcome | None:
    if progress.step >= cfg.trainer.steps:
        length = "trainer.epochs" if cfg.trainer.epochs else "trainer.steps"
        log.info("%s is already finished, at step %d. Raise %s to go on.", run_dir, progress.step, length)
    elif progress.step >= (cfg.trainer.stop_at or cfg.trainer.steps):
        log.info(
            "%s is at step %d already. Raise or remove trainer.stop_at to go on.", run_dir, progress.step
        )
    else:
        return None
    return Outcome(progress.step, progress.val_loss)


def _set_first_weights(cfg: Config, parts: Ingredients, learner: Learner, ranks: Ranks) -> None:
    if cfg.checkpoint.init_from:
        folder = ranks.from_first(lambda: folders.find_checkpoint(Path(str(cfg.checkpoint.init_from))))
        if problem := damage(folder, ranks):
            raise UserError(f"checkpoint.init_from: {folder} is damaged: {problem}")
        fix = "Choose the model and tokenizer that it was trained with."
        check_same_model(
            folders.read_state(folder), parts.model.identity(), f"{folder} holds another model", fix
        )
        load(folder, learner.optimizer.slots, with_moments=False)
        log.info("starting from the weights of %s", folder)
    elif cfg.model.path and cfg.model.pretrained:
        learner.optimizer.fill(pretrained_weights(fetch(cfg.model.path, WEIGHT_FILES), parts.model))
    else:
        learner.optimizer.fill(random_weights(parts.model.arch, cfg.seed))


def _claim_folder(
    job: Job,
    record: dict[str, Any],
    start: dict[str, Any],
    damaged: dict[Path, str],
    resumed_step: int | None,
) -> float:
    """Bring the folder back to the step that training goes on from. Returns the seconds spent so far."""
    folder = RunFolder(job.run_dir)
    for checkpoint, problem in damaged.items():
        aside = folders.set_aside(checkpoint)
        log.warning("%s is damaged: %s. It is set aside as %s.", checkpoint.name, problem, aside.name)
    if record["starts"] and resumed_step is None:
        log.warning("the previous start ended before its first checkpoint, so training begins at step 1")
    folders.remove_partial(folder.checkpoints)
    folder.record_start(record, start, job.hydra_files)
    last_row = jsonl.rewind(folder.metrics, resumed_step)
    return last_row["perf/elapsed"] if last_row else 0.0


def _workload(
    cfg: Config, parts: Ingredients, seq_len: int, precision: str, device: torch.device
) -> Workload:
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    peak = None if gpu is None else gpu.bf16_tflops if precision == "bf16" else gpu.fp32_tflops
    return Workload(cfg.trainer.global_batch * seq_len, parts.model.arch.flops_per_token(seq_len), peak)


def _introduce(
    job: Job, parts: Ingredients, layout: Layout, learner: Learner, seq_len: int, ranks: Ranks
) -> None:
    arch, cfg = parts.model.arch, job.cfg
    axes = {
        "dp": layout.dp,
        "tp": layout.tp,
        "pp": layout.pp,
        "vpp": layout.vpp,
        "cp": layout.cp,
        "ep": layout.ep,
    }
    split = ", ".join(f"{axis} {size}" for axis, size in axes.items() if size > 1) or "one rank"
    log.info("run_dir: %s", job.run_dir)
    log.info(
        f"{parts.model.config.model_type} with {parameter_count(arch):,} parameters, vocabulary {arch.vocab:,}; "
        f"{cfg.optim.kind}, {learner.precision} on {ranks.device.type}, {split}; "
        f"{cfg.trainer.steps:,} steps of {cfg.trainer.global_batch} rows of {seq_len} tokens, "
        f"{learner.micro_batch} rows at a time"
    )
    if unused := dropout_fields(parts.model.config):
        log.info(
            "training without dropout, which would depend on the layout (%s)",
            ", ".join(unused),
        )
