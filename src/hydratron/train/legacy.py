"""Runs and sweeps that release 0.1 began go on as they began, although defaults have changed since."""

from contextlib import suppress
from typing import Any

from hydratron.config.schema import Config
from hydratron.data.legacy import began_as_legacy
from hydratron.errors import UserError
from hydratron.run.checkpoints import list_checkpoints, read_state
from hydratron.run.folder import RunFolder
from hydratron.run.job import TrainingJob

NOTICE = (
    "This run or its sweep began under release 0.1, so it keeps that release's rules for reading data and "
    "for validation. CHANGELOG.md lists the faults in those; a new run_dir is free of them."
)


def legacy_sibling(job: TrainingJob) -> dict[str, Any]:
    """A checkpoint's state that a new job takes its defaults from, to be comparable; or nothing."""
    for run_dir in job.siblings:
        for checkpoint in list_checkpoints(RunFolder(run_dir).checkpoints):
            with suppress(OSError, ValueError, UserError):
                state = read_state(checkpoint)
                return state if began_as_legacy(state["data"]) else {}
    return {}


def with_legacy_evaluation(job: TrainingJob, state: dict[str, Any]) -> Config:
    """That release counted validation in batches."""
    old = Config.model_validate(state["config"]).trainer
    if (
        old.eval_batches == "auto"
        or job.cfg.trainer.eval_batches != "auto"
        or "trainer.eval_tokens" in job.typed
    ):
        return job.cfg
    return job.cfg.with_trainer(eval_batches=old.eval_batches, eval_tokens=old.eval_tokens)


def keeps_legacy_model(state: dict[str, Any], cfg: Config) -> bool:
    """The same overrides could describe another model then, so the checkpoint's own config decides."""
    old = state["config"]["model"]
    is_unchanged = (old["config"], old["vocab_size"]) == (cfg.model.config, cfg.model.vocab_size)
    return is_unchanged and old["kind"] == cfg.model.kind and began_as_legacy(state["data"])


def with_legacy_rope(cfg: Config, state: dict[str, Any]) -> Config:
    """That release let transformers add its defaults to this override, and stored the result."""
    stored, asked = (
        each.get("rope_parameters") for each in (state["config"]["model"]["config"], cfg.model.config)
    )
    if not (isinstance(stored, dict) and isinstance(asked, dict) and asked.items() <= stored.items()):
        return cfg
    model = cfg.model.model_copy(update={"config": cfg.model.config | {"rope_parameters": stored}})
    return cfg.model_copy(update={"model": model})
