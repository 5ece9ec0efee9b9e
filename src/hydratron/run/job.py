"""What is asked of a run, and how it ended. Both travel between processes."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from hydratron.config.compose import typed_keys
from hydratron.config.redaction import redact
from hydratron.config.schema import Config


@dataclass(frozen=True)
class TrainingJob:
    """One start of a run."""

    cfg: Config
    run_dir: Path
    name: str = "hydratron"
    group: str | None = None  # the sweep
    hydra_files: dict[str, str] = field(default_factory=dict)  # by name, for the run's folder
    started: float = field(default_factory=time.time)
    spent: float = 0.0  # seconds of trainer.time_limit that the sweep's earlier jobs used
    typed: frozenset[str] = frozenset()  # the keys that the command line set
    siblings: tuple[Path, ...] = ()  # the sweep's earlier jobs that this one is compared with
    model_folder: Path | None = None  # where the launcher has fetched it already

    @classmethod
    def of(cls, cfg: Config, run_dir: Path, hydra_config: Any = None) -> Self:
        overrides = cfg.overrides
        # Hydra would write these before the job is accepted, over those of the run that it continues.
        files: dict[str, Any] = {"config.yaml": cfg.stored(), "overrides.yaml": list(overrides)}
        files |= {"hydra.yaml": {"hydra": hydra_config}} if hydra_config else {}
        texts = {
            name: redact(OmegaConf.to_yaml(OmegaConf.create(content))) for name, content in files.items()
        }
        name = " ".join(override.lstrip("+") for override in overrides if not override.startswith("run_dir="))
        return cls(cfg, run_dir, redact(name) or run_dir.name, hydra_files=texts, typed=typed_keys(overrides))


@dataclass(frozen=True)
class Outcome:
    """Where a start left its run."""

    run_dir: Path
    step: int
    val_loss: float | None  # the latest
    finished: bool
    interrupted: bool = False  # by a signal or the time limit
    amendments: tuple[str, ...] = ()  # changes in the middle of the run that alter its result


class RankFailed(Exception):
    """A rank crashed. The message holds its traceback, so this exception's own is of no interest."""
