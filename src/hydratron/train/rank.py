"""What surrounds a rank's work: the other ranks, the log, the folder's lock and the wording of its errors."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from hydratron.config.code import make_importable
from hydratron.config.redaction import redact
from hydratron.engine.ranks import Ranks, joined
from hydratron.engine.releases import check_release
from hydratron.errors import UserError
from hydratron.run.folder import RunFolder
from hydratron.run.job import TrainingJob
from hydratron.run.resume import recalling_last_start
from hydratron.train.logs import LogFile, logging_as

log = logging.getLogger(__name__)

MEMORY_FIX = (
    "Lower trainer.micro_batch, or set trainer.recompute=true or distributed.zero=true. "
    "`hydratron plan --gpu TYPE` with the same overrides lists the layouts that fit."
)


def enter_run(job: TrainingJob, store: Any, stack: ExitStack) -> tuple[TrainingJob, Ranks, LogFile]:
    """All of it lasts until `stack` closes."""
    distributed = job.cfg.distributed
    check_release(distributed.pp, distributed.zero)
    make_importable(job.cfg.code.dir)
    ranks = stack.enter_context(joined(distributed.timeout, store))
    # Ranks that were started from outside each made up their own default folder.
    job = replace(job, run_dir=ranks.from_first(lambda: job.run_dir))
    log_file = stack.enter_context(logging_as(ranks.rank))
    ranks.from_first(lambda: stack.enter_context(RunFolder(job.run_dir).locked()))
    stack.enter_context(recalling_last_start(job))
    stack.enter_context(_explaining(ranks.rank))
    return job, ranks, log_file


@contextmanager
def _explaining(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug(
            "failed: %s", redact(str(error) if isinstance(error, UserError) else traceback.format_exc())
        )
        if isinstance(error, torch.OutOfMemoryError):
            raise UserError(f"rank {rank}: {error}\n{MEMORY_FIX}") from None
        raise
