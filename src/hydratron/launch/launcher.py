"""Check a job, then run it here, in ranks started here, or as one of the ranks that torchrun started."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from hydratron.config.layout import choose_layout
from hydratron.config.schema import Config
from hydratron.engine.env import import_megatron, set_variables
from hydratron.errors import UserError
from hydratron.launch import slurm
from hydratron.model.description import describe, preset_shape
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.stopping import StopRequest, catching_signals


def launch(job: TrainingJob, stop: StopRequest | None = None) -> Outcome:
    """`stop` is for a caller that catches the signals itself."""
    cfg, asked = job.cfg, job.cfg.distributed
    outside = _outside_world(cfg)
    # Whatever can be refused without torch is refused first, as importing it takes seconds.
    if shape := preset_shape(cfg.model):
        choose_layout(cfg, shape, outside or asked.nproc or asked.fewest_ranks, cfg.data.seq_len)

    with nullcontext(stop) if stop else catching_signals() as stop:
        nproc = 1 if outside else asked.nproc or _one_per_gpu()
        # A sweep's job gets its own process, where it can neither crash the sweep nor leave state behind.
        if outside or (nproc == 1 and not asked.max_restarts and not job.group):
            if shape and not outside:
                choose_layout(cfg, shape, 1, cfg.data.seq_len)
            return run_rank(job, stop)

        from hydratron.launch import local
        from hydratron.train.inputs import model_folder

        local.warm_up()
        job = replace(job, model_folder=model_folder(cfg, job.run_dir))
        shape = shape or describe(cfg.model, job.model_folder).shape
        choose_layout(cfg, shape, nproc, cfg.data.seq_len)
        return local.run_ranks(partial(run_rank, job), nproc, asked.max_restarts, stop)[0]


def run_rank(job: TrainingJob, stop: StopRequest, store: Any = None) -> Outcome:
    set_variables()
    import_megatron()  # which only loads reliably in this way, and the recipe's modules import it
    from hydratron.train.recipe import train

    return train(job, stop, store)


def _outside_world(cfg: Config) -> int | None:
    """The number of ranks, where something else has started them."""
    slurm.export_ranks()
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    local = os.environ.get("LOCAL_WORLD_SIZE")
    if local and cfg.distributed.nproc not in (None, int(local)):
        raise UserError(
            f"distributed.nproc={cfg.distributed.nproc}, but {local} ranks were started on this machine; "
            "set distributed.nproc=null"
        )
    if cfg.distributed.max_restarts:
        raise UserError(
            "distributed.max_restarts cannot restart ranks started from outside; use --max-restarts"
        )
    return int(os.environ["WORLD_SIZE"])


def _one_per_gpu() -> int:
    from hydratron.engine.devices import gpu_count

    return gpu_count() or 1
