"""Decide whether a config may continue, or start from, a checkpoint."""

import logging
from pathlib import Path
from typing import Any

from hydratron.config.compose import differences
from hydratron.config.schema import Config
from hydratron.errors import UserError

log = logging.getLogger(__name__)

FIX = "Restore the old values to continue it, or name a new run_dir."


def check_continuation(state: dict[str, Any], cfg: Config, identity: dict[str, Any]) -> list[str]:
    """Refuse what cannot be honoured in the middle of a run, and return the other changes."""
    check_same_model(state, identity, "this run_dir holds another model", FIX)
    old = Config.model_validate(state["config"])  # keys that a later release added take their defaults
    changes = differences(old.stored(), cfg.stored())
    changes.pop("run_dir", None)
    fixed = ["seed", "optim.kind", "model.pretrained"]
    # These gave the first weights. They may move, but naming other weights now would have no effect.
    for key, path in ("model.path", old.model.path), ("checkpoint.init_from", old.checkpoint.init_from):
        moved = path and Path(path).is_absolute() and not Path(path).exists()
        if not moved and not changes.get(key, "").endswith("-> None"):
            fixed.append(key)
    if refused := [f"{key}: {changes[key]}" for key in fixed if key in changes]:
        raise UserError("\n  ".join(["these cannot change in the middle of a run:", *refused]) + "\n" + FIX)
    return [f"{key}: {change}" for key, change in changes.items()]


def check_same_model(state: dict[str, Any], identity: dict[str, Any], problem: str, fix: str) -> None:
    changes = differences(state["model"], identity)
    if "layers" in changes:
        changes.pop("windows", None)  # one for each layer
    if changes:
        lines = [f"{key}: {change}" for key, change in changes.items()]
        raise UserError("\n  ".join([f"{problem} (saved -> asked for):", *lines]) + "\n" + fix)
