"""Decide whether a config may continue, or start from, a checkpoint."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from hydratron.config.compose import differences
from hydratron.config.schema import Config
from hydratron.errors import UserError
from hydratron.training.job import Job
from hydratron.training.sweep_names import as_typed, is_operational

log = logging.getLogger(__name__)

FIX = "Restore the old values to continue it, or name a new run_dir."


def check_continuation(state: dict[str, Any], cfg: Config, identity: dict[str, Any]) -> dict[str, str]:
    """Refuse what cannot be honoured in the middle of a run, and return the other changes."""
    check_same_model(state, identity, "this run_dir holds another model", FIX)
    old = Config.model_validate(state["config"])  # keys that a later release added take their defaults
    changes = differences(old.stored(), cfg.stored())
    changes.pop("run_dir", None)
    fixed = ["seed", "optim.kind", "model.pretrained"]
    if "blend" not in (old.data.kind, cfg.data.kind):
        fixed.append("data.kind")
    # These gave the first weights. They may move, but naming other weights now would have no effect.
    for key, path in ("model.path", old.model.path), ("checkpoint.init_from", old.checkpoint.init_from):
        moved = path and Path(path).is_absolute() and not Path(path).exists()
        if not moved and not changes.get(key, "").endswith("-> None"):
            fixed.append(key)
    if refused := [f"{key}: {changes[key]}" for key in fixed if key in changes]:
        raise UserError("\n  ".join(["these cannot change in the middle of a run:", *refused]) + "\n" + FIX)
    return changes


def log_changes(checkpoint: Path, changes: dict[str, str]) -> None:
    """Those that alter the result stand out, as they often come from an override that was forgotten."""
    log.info("continuing from %s", checkpoint.name)
    for key, change in changes.items():
        log.log(logging.INFO if is_operational(key) else logging.WARNING, "  changed %s: %s", key, change)


@contextmanager
def recalling_last_start(job: Job) -> Iterator[None]:
    """Add the run's earlier overrides to a refusal, whose cause is often one that was left out."""
    try:
        yield
    except UserError as error:
        stored = job.run_dir / ".hydra/overrides.yaml"
        text = stored.read_text("utf-8") if stored.exists() else None
        if text in (None, job.hydra_files.get("overrides.yaml")):
            raise
        typed = shlex.join(as_typed(OmegaConf.create(text)))
        raise UserError(f"{error}\nThis run was last started with: {typed}") from None


def check_same_model(state: dict[str, Any], identity: dict[str, Any], problem: str, fix: str) -> None:
    changes = differences(state["model"], identity)
    if "layers" in changes:
        changes.pop("windows", None)  # one for each layer
    if changes:
        lines = [f"{key}: {change}" for key, change in changes.items()]
        raise UserError("\n  ".join([f"{problem} (saved -> asked for):", *lines]) + "\n" + fix)
