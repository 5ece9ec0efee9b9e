"""Decide whether a config may continue, or start from, a checkpoint."""

import itertools
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from hydratron.config.compose import as_typed, differences
from hydratron.config.schema import Config
from hydratron.errors import UserError
from hydratron.run.folder import RunFolder
from hydratron.run.job import TrainingJob

log = logging.getLogger(__name__)

FIX = "Restore the old values to continue it, or name a new run_dir."
# The keys that may change in the middle of a run, but make it another run than a new one would be.
_ALTERS_TRAINING = re.compile(
    r"(optim|objective|callbacks|code\.digests)\..*|model\.(aux_loss|router_bias_rate|config\..*)|data\.sources\..*\.weight"
    r"|trainer\.(steps|epochs|global_batch|precision|skip_spikes)"
)
# These say how a job is run and not what it learns, so they may change when it continues.
OPERATIONAL = re.compile(
    r"(distributed|timers|wandb|checkpoint(?!\.init_from))(\..*)?|data\.cache_dir|code\.dir"
    r"|trainer\.(stop_at|time_limit|micro_batch|log_every|eval_every|recompute|compile)"
)
_ALTERS_EVALUATION = ("trainer.eval_tokens", "trainer.eval_batches")


def is_operational(key: str) -> bool:
    return bool(OPERATIONAL.fullmatch(key.lstrip("~")))


def check_continuation(state: dict[str, Any], cfg: Config) -> dict[str, str]:
    """Refuse what cannot be honoured in the middle of a run, and return the other changes."""
    old = Config.model_validate(state["config"])  # keys that a later release added take their defaults
    changes = differences(old.stored(), cfg.stored())
    changes.pop("run_dir", None)
    for name, plugin in (old.plugins() | cfg.plugins()).items():
        if changes.pop(key := f"code.digests.{name}", None) and f"{name}._target_" not in changes:
            changes[key] = f"the source of {plugin.target} was edited"
    fixed = ["seed", "optim.kind", "optim.torch._target_", "optim.rule._target_", "optim.scope"]
    fixed += ["model.pretrained", "model.revision", "model.freeze"]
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


def kept_precision(state: dict[str, Any], cfg: Config) -> str:
    """`auto` chooses once, so that another machine or release does not change a run's numbers."""
    was_auto = state and state["config"]["trainer"]["precision"] == "auto"
    return state["precision"] if was_auto and cfg.trainer.precision == "auto" else cfg.trainer.precision


def unused_changes(state: dict[str, Any], cfg: Config, changes: dict[str, str]) -> dict[str, str]:
    """Of a start that has no step left to train: those that would have given another result."""
    unused = {
        key: change
        for key, change in changes.items()
        if _ALTERS_TRAINING.fullmatch(key) or key in _ALTERS_EVALUATION
    }
    if cfg.trainer.precision in ("auto", state["precision"]):
        unused.pop("trainer.precision", None)
    return unused


def amendments(starts: list[dict[str, Any]]) -> tuple[str, ...]:
    """What was changed from one start to the next."""
    found = []
    for before, after in itertools.pairwise(starts):
        old, new = (Config.model_validate(start["config"]).stored() for start in (before, after))
        for key, change in differences(old, new).items():
            if _ALTERS_TRAINING.fullmatch(key) and not (key == "trainer.precision" and "auto" in change):
                found.append(f"{key}: {change} after step {after['step']}")
    return tuple(found)


def log_changes(checkpoint: Path, changes: dict[str, str]) -> None:
    """Those that alter the result stand out, as they often come from an override that was forgotten."""
    log.info("continuing from %s", checkpoint.name)
    for key, change in changes.items():
        log.log(logging.INFO if is_operational(key) else logging.WARNING, "  changed %s: %s", key, change)


@contextmanager
def recalling_last_start(job: TrainingJob) -> Iterator[None]:
    """Add the run's earlier overrides to a refusal, whose cause is often one that was left out."""
    try:
        yield
    except UserError as error:
        stored = RunFolder(job.run_dir).overrides  # a start that was accepted has written its own
        text = stored.read_text("utf-8") if stored.exists() else None
        if text in (None, job.hydra_files.get(stored.name)):
            raise
        typed = shlex.join(as_typed(OmegaConf.create(text)))
        raise UserError(f"{error}\nThis run was last started with: {typed}") from None


def check_same_model(saved: dict[str, Any], asked: dict[str, Any], problem: str, fix: str) -> None:
    """Both are a model's identity."""
    changes = differences(saved, asked)
    if "layers" in changes:  # some keys have a value for each
        changes = {key: change for key, change in changes.items() if "[" not in change}
    if changes:
        lines = [f"{key}: {change}" for key, change in changes.items()]
        raise UserError("\n  ".join([f"{problem} (saved -> asked for):", *lines]) + "\n" + fix)
