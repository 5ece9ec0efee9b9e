"""The Hydra application behind train.py and `hydratron train`."""

import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydratron.config.compose import CONF_DIR, register_defaults, unknown_key, validate
from hydratron.config.data import redact
from hydratron.errors import UserError
from hydratron.training.job import Job, RankFailed
from hydratron.training.launch import launch
from hydratron.training.stopping import exit_now


def main() -> None:
    run_hydra(train)


def run_hydra(task: Callable[[DictConfig], Any]) -> None:
    """Compose the config from the command line, and call `task` with it."""
    register_defaults()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # leaves the reporting of errors to us
    with clean_errors():
        hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")(task)()


def train(composed: DictConfig) -> float | None:
    with hydra_job(composed) as job:
        return launch(job).val_loss


@contextmanager
def hydra_job(composed: DictConfig) -> Iterator[Job]:
    started, runtime = time.time(), HydraConfig.get()
    run_dir = Path(runtime.runtime.output_dir)
    with clean_errors(), _removed_if_empty(run_dir):
        cfg = validate(composed)
        overrides = list(runtime.overrides.task)
        named = any(override.startswith("run_dir=") for override in overrides)
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not named and not runtime.overrides.hydra:
            raise UserError(
                "with --max-restarts, name a run_dir: each restart would begin a new run otherwise"
            )
        # Hydra would write these before the job is accepted, over those of the run that it continues.
        files = {"config.yaml": cfg.stored(), "hydra.yaml": {"hydra": runtime}, "overrides.yaml": overrides}
        texts = {
            name: redact(OmegaConf.to_yaml(OmegaConf.create(content))) for name, content in files.items()
        }
        name = " ".join(override.lstrip("+") for override in overrides if not override.startswith("run_dir="))
        yield Job(cfg, run_dir, redact(name) or run_dir.name, hydra_files=texts, started=started)


@contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    """Hydra makes the folder before anything is checked."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def clean_errors() -> Iterator[None]:
    """End with one message and a non-zero status."""
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; the last checkpoint is intact", file=sys.stderr)
        exit_now(130)
    except Exception as error:
        report(error)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            exit_now(1)
        sys.exit(1)


def report(error: Exception) -> None:
    if isinstance(error, HydraException | OmegaConfBaseException):
        message = _hydra_message(str(error))
    elif isinstance(error, UserError | RankFailed | FileExistsError | PermissionError):
        message = str(error)
    else:
        message = "".join(traceback.format_exception(error)).rstrip()
    rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
    print(redact(f"{rank}error: {message}"), file=sys.stderr, flush=True)


def _hydra_message(message: str) -> str:
    key = re.match(r"Could not override '([^']*)'\.\nTo append to your config use", message)
    if key and not key[1].startswith(("model.config.", "data.sources.", "hydra.")):
        return unknown_key(key[1])  # Hydra would suggest a "+", which is refused as well
    return message.split("Config search path:")[0].strip()
