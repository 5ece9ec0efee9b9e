"""Where a start begins: nowhere if the run is done, else with its first weights and its folder in order."""

import logging
from pathlib import Path
from typing import Any

from hydratron.checkpoint import folder as folders
from hydratron.checkpoint.load import damage, load
from hydratron.config.schema import Config
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.metrics import jsonl
from hydratron.model.description import fetch
from hydratron.model.weights import WEIGHT_FILES, pretrained_weights, random_weights
from hydratron.training.ingredients import Ingredients
from hydratron.training.job import Job, Outcome
from hydratron.training.learner import Learner
from hydratron.training.monitor import Progress
from hydratron.training.resume import check_same_model
from hydratron.training.run_folder import RunFolder
from hydratron.training.sweep_names import is_operational

log = logging.getLogger(__name__)


def already_done(job: Job, progress: Progress, changes: dict[str, str]) -> Outcome | None:
    trainer, step = job.cfg.trainer, progress.step
    if finished := step >= trainer.steps:
        length = "trainer.epochs" if trainer.epochs else "trainer.steps"
        advice = "" if job.group else f" Raise {length} to go on."  # in a sweep that would make a new job
        log.info("%s is already finished, at step %d.%s", job.run_dir, step, advice)
    elif step >= (trainer.stop_at or trainer.steps):
        log.info("%s is at step %d already. Raise or remove trainer.stop_at to go on.", job.run_dir, step)
    else:
        return None
    if unused := [key for key in changes if not is_operational(key)]:
        log.warning("Nothing was trained with the new %s. For that, name a new run_dir.", ", ".join(unused))
    return Outcome(progress.step, progress.val_loss, finished)


def set_first_weights(cfg: Config, parts: Ingredients, learner: Learner, ranks: Ranks) -> None:
    if cfg.checkpoint.init_from:
        folder = ranks.from_first(lambda: folders.find_checkpoint(Path(str(cfg.checkpoint.init_from))))
        if problem := damage(folder, ranks):
            raise UserError(f"checkpoint.init_from: {folder} is damaged: {problem}")
        fix = "Choose the model and tokenizer that it was trained with."
        check_same_model(
            folders.read_state(folder), parts.model.identity(), f"{folder} holds another model", fix
        )
        load(folder, learner.optimizer.slots, with_moments=False)
        log.info("starting from the weights of %s", folder)
    elif cfg.model.path and cfg.model.pretrained:
        learner.optimizer.fill(pretrained_weights(fetch(cfg.model.path, WEIGHT_FILES), parts.model))
    else:
        learner.optimizer.fill(random_weights(parts.model.arch, cfg.seed))


def claim_folder(
    job: Job,
    record: dict[str, Any],
    start: dict[str, Any],
    damaged: dict[Path, str],
    resumed_step: int | None,
) -> float:
    """Bring the folder back to the step that training goes on from. Returns the seconds spent so far."""
    folder = RunFolder(job.run_dir)
    for checkpoint, problem in damaged.items():
        aside = folders.set_aside(checkpoint)
        log.warning("%s is damaged: %s. It is set aside as %s.", checkpoint.name, problem, aside.name)
    if record["starts"] and resumed_step is None:
        log.warning("the previous start ended before its first checkpoint, so training begins at step 1")
    folders.remove_partial(folder.checkpoints)
    folder.record_start(record, start, job.hydra_files)
    last_row = jsonl.rewind(folder.metrics, resumed_step)
    return last_row["perf/elapsed"] if last_row else 0.0
