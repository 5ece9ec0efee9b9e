"""The Hydra application behind train.py and `hydratron train`. It checks the config, and calls `launch`."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from hydratron.cli import completion
from hydratron.config.arguments import for_hydra
from hydratron.config.compose import CONF_DIR, as_typed, register_defaults, validate
from hydratron.errors import UserError
from hydratron.launch.failures import clean_errors
from hydratron.launch.launcher import launch
from hydratron.run.job import TrainingJob
from hydratron.sweeps import job as sweep_job
from hydratron.sweeps import supervisor
from hydratron.sweeps.folder import SweepFolder
from hydratron.system import allow_more_open_files


def main() -> None:
    if not completion.answer(sys.argv[1:]):
        run_hydra(train)
    # Spares over a second of collecting torch's objects at exit. Triton would report its own as leaked.
    if "triton" not in sys.modules:
        gc.freeze()


def run_hydra(task: Callable[[DictConfig], Any]) -> None:
    """Compose the config from the command line, and call `task` with it."""
    register_defaults()
    allow_more_open_files()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # leaves the reporting of errors to us
    with clean_errors(), supervisor.supervised():
        sys.argv[1:] = for_hydra(sys.argv[1:])
        hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")(task)()


def train(composed: DictConfig) -> float | None:
    """Returns the validation loss, for sweepers that search."""
    runtime = HydraConfig.get()
    run_dir = Path(runtime.runtime.output_dir)
    if supervisor.Sweep().begun:
        with _removed_if_empty(run_dir):
            return sweep_job.run(lambda: _job(composed), run_dir, as_typed(runtime.overrides.task))
    with hydra_job(composed) as job:
        if (launcher := runtime.runtime.choices["hydra/launcher"]) != "basic":
            raise UserError(f"Hydra uses hydra/launcher={launcher} only with -m; add it, even for one job")
        if SweepFolder(run_dir).exists():
            raise UserError(f"{run_dir} holds a sweep; add -m to continue it, or name another run_dir")
        return launch(job).val_loss


@contextmanager
def hydra_job(composed: DictConfig) -> Iterator[TrainingJob]:
    with clean_errors(), _removed_if_empty(Path(HydraConfig.get().runtime.output_dir)):
        yield _job(composed)


def _job(composed: DictConfig) -> TrainingJob:
    runtime = HydraConfig.get()
    run_dir, cfg = Path(runtime.runtime.output_dir), validate(composed)
    if supervisor.Sweep().begun:
        cfg = cfg.model_copy(update={"run_dir": str(run_dir)})
    overrides = as_typed(runtime.overrides.task)
    named = any(override.startswith("run_dir=") for override in overrides)
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not named and not runtime.overrides.hydra:
        raise UserError("with --max-restarts, name a run_dir: each restart would begin a new run otherwise")
    return TrainingJob.of(cfg, run_dir, runtime)


@contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    """Hydra makes the folder before anything is checked."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
