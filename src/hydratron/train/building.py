"""The steps of the recipe that need a few lines each."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state as mpu

from hydratron.checkpoint.model_files import model_files
from hydratron.checkpoint.retention import Retention
from hydratron.checkpoint.save import Saver
from hydratron.checkpoint.state import TrainState
from hydratron.config.code import source_files
from hydratron.config.layout import Layout, choose_layout
from hydratron.config.schema import Config
from hydratron.data import Batch, Stream
from hydratron.engine.ranks import Ranks, split_into_groups
from hydratron.errors import UserError
from hydratron.model.parallel import ParallelModel
from hydratron.objectives.loss import Loss
from hydratron.plan.memory import Footprint, choose_micro_batch
from hydratron.run.checkpoints import CODE, MODEL_FILES
from hydratron.run.folder import RunFolder
from hydratron.train.callbacks.runner import Callbacks
from hydratron.train.start import Start


def split_ranks(start: Start, ranks: Ranks) -> tuple[Config, Layout]:
    """Make Megatron's process groups. Also gives the config with its precision and micro-batch chosen."""
    cfg, model, seq_len, device = start.job.cfg, start.inputs.model, start.corpus.seq_len, ranks.device
    layout = choose_layout(cfg, model.shape, ranks.world, seq_len)
    split_into_groups(layout, ranks)
    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    footprint = Footprint.of(cfg, seq_len, start.precision)
    fitting = choose_micro_batch(model.arch, layout, footprint, cfg.trainer.global_batch, gpu_bytes)
    micro_batch = cfg.trainer.micro_batch or min(ranks.gather(fitting))
    return cfg.with_trainer(precision=start.precision, micro_batch=micro_batch), layout


def open_data(start: Start, layout: Layout) -> tuple[Stream, list[Batch]]:
    """A bad first shard is found here, and validation is read now so that no evaluation can fail for it."""
    trainer, place = start.job.cfg.trainer, (mpu.get_data_parallel_rank(), layout.dp)
    stream = start.corpus.stream(trainer.global_batch, *place)
    if start.state:
        stream.load_state_dict(start.state["data"])
    if trainer.steps:
        stream.wait_for_rows()
    return stream, list(start.corpus.validation(trainer.global_batch, *place, *trainer.eval_limits))


def seed_plugins(cfg: Config, step: int) -> None:
    """Random numbers in the user's code are the same on all ranks, and after a resume."""
    if cfg.code.dir:
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(zlib.crc32(f"{cfg.seed} {step}".encode()))


def stateful_plugins(cfg: Config, loss: Loss, callbacks: Callbacks, model: ParallelModel) -> dict[str, Any]:
    """A name holds the `_target_`, so that no other class is ever given the state."""
    built = {f"callbacks.{name}": callback for name, callback in callbacks.own.items()}
    if cfg.objective.target and model.modules[-1].post_process:
        built["objective"] = loss.objective
    plugins = cfg.plugins()
    stateful = {
        f"{key} ({plugins[key].target})": each for key, each in built.items() if hasattr(each, "state_dict")
    }
    for name, plugin in stateful.items():
        if not hasattr(plugin, "load_state_dict"):
            raise UserError(f"{name} has state_dict(), so it needs load_state_dict(state) to resume")
    return stateful


def build_saver(start: Start, state: TrainState, carried: dict[str, bytes]) -> Saver:
    """Refuses a run whose checkpoints could not be written."""
    job, cfg, corpus, files = start.job, start.job.cfg, start.corpus, {}
    if state.ranks.rank == 0:
        # A checkpoint's files also know the stop tokens of conversations that are now paused.
        source = start.checkpoint / MODEL_FILES if start.checkpoint else start.inputs.source
        files = carried | model_files(
            start.inputs.model.hf_config, corpus.tokenizer, source, corpus.stop_tokens
        )
        for plugin in cfg.model.sublayers.values():
            files |= {
                f"{CODE}/{name}": path.read_bytes() for name, path in source_files(plugin.target).items()
            }
    root, is_deliberate = RunFolder(job.run_dir).checkpoints, "checkpoint.keep" in job.typed
    saver = Saver(Retention(root, start.record["id"], cfg.checkpoint.keep, is_deliberate), state, files)
    every, last = cfg.checkpoint.every, cfg.trainer.last_step
    saves = 1 + (max(0, (last - 1) // every - start.progress.step // every) if every else 0)
    saver.check_room(saves, with_optimizer=cfg.trainer.steps > 0)
    if cfg.checkpoint.background and saves > 1:
        saver.reserve()
    return saver
