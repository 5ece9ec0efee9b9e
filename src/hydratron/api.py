"""Hydratron from a script or a notebook, and the base classes for your own code."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch

from hydratron.config import compose as composing
from hydratron.config.arguments import as_overrides
from hydratron.config.data import local_path
from hydratron.config.schema import Config
from hydratron.data import IGNORE
from hydratron.errors import UserError
from hydratron.launch.launcher import launch
from hydratron.metrics import jsonl
from hydratron.objectives import Objective, TokenObjective
from hydratron.optim.rule import UpdateRule
from hydratron.run.checkpoints import MODEL_FILES
from hydratron.run.folder import RunFolder, find_checkpoint
from hydratron.run.job import Outcome, TrainingJob
from hydratron.sweeps.folder import SweepFolder
from hydratron.train.callbacks import Callback

__all__ = [
    "IGNORE",
    "Callback",
    "Objective",
    "TokenObjective",
    "UpdateRule",
    "UserError",
    "compose",
    "load_metrics",
    "load_model",
    "load_tokenizer",
    "train",
]


def compose(*overrides: str, config_dir: str | Path | None = None) -> Config:
    """The checked config that these command-line overrides give. `config_dir` is as `--config-dir`."""
    return composing.compose(as_overrides(overrides), None if config_dir is None else Path(config_dir))


def train(cfg: Config) -> Outcome:
    """Train or continue the run in `cfg.run_dir`, on as many ranks as it asks for."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UserError('each rank imports your script, so call train() under `if __name__ == "__main__":`')
    if SweepFolder(run_dir := local_path(cfg.run_dir, "run_dir").absolute()).exists():
        raise UserError(f"{run_dir} holds a sweep; name another run_dir")
    return launch(TrainingJob.of(cfg, run_dir))


def load_metrics(run_dir: str | Path) -> list[dict[str, Any]]:
    """One dict for each logged step. `pandas.DataFrame` takes the list as it is."""
    if not (folder := RunFolder(Path(run_dir).expanduser())).holds_run():
        raise UserError(f"{run_dir} is not a run's folder")
    return jsonl.read(folder.metrics)


def load_model(source: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    """The transformers model of a run or a checkpoint, on the CPU, with your own sublayers in place."""
    from hydratron.checkpoint.export import sound_checkpoint
    from hydratron.checkpoint.hf_model import load_hf_model

    return load_hf_model(sound_checkpoint(Path(source).expanduser()), dtype)


def load_tokenizer(source: str | Path) -> Any:
    """The tokenizer of a run or a checkpoint."""
    from hydratron import data

    return data.load_tokenizer(str(find_checkpoint(Path(source).expanduser()) / MODEL_FILES))
