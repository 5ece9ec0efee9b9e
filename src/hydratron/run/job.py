"""What is asked of a run, and how it ended. Both travel between processes."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from hydratron.config.schema import Config


@dataclass(frozen=True)
class TrainingJob:
    cfg: Config
    run_dir: Path
    name: str = "hydratron"
    group: str | None = None  # the sweep
    hydra_files: dict[str, str] = field(default_factory=dict)  # the contents of .hydra/
    started: float = field(default_factory=time.time)
    spent: float = 0.0  # seconds of trainer.time_limit that the sweep's earlier jobs used
    typed: frozenset[str] = frozenset()  # the keys that the command line set
    siblings: tuple[Path, ...] = ()  # the sweep's earlier jobs that this one is compared with


@dataclass(frozen=True)
class Outcome:
    step: int
    val_loss: float | None  # the latest
    finished: bool
    interrupted: bool = False  # by a signal or the time limit
    amendments: tuple[str, ...] = ()  # changes in the middle of the run that alter its result


class RankFailed(Exception):
    """A rank crashed. The message holds its traceback, so this exception's own is of no interest."""
