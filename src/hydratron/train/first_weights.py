"""Where a start's weights come from: its own checkpoint, another run, a pretrained model, or the seed."""

import logging
from pathlib import Path

from hydratron.checkpoint.chunks import StoredTensors
from hydratron.checkpoint.load import damage, load_weights
from hydratron.checkpoint.state import TrainState
from hydratron.config.compose import differences
from hydratron.errors import UserError
from hydratron.model.hub import WEIGHT_FILES, fetch
from hydratron.model.overrides import WINDOW_FIELDS
from hydratron.model.weight_sources import pretrained_weights, random_weights
from hydratron.run.folder import find_checkpoint
from hydratron.run.resume import check_same_model, log_changes
from hydratron.train.inputs import identity, saved_identity
from hydratron.train.start import Start
from hydratron.waiting import announced

log = logging.getLogger(__name__)


def set_weights(start: Start, state: TrainState) -> None:
    cfg, model, ranks = start.job.cfg, start.inputs.model, state.ranks
    if start.checkpoint:
        state.load(start.checkpoint, start.state)
        log_changes(start.checkpoint, start.changes)
    elif cfg.checkpoint.init_from:
        folder = ranks.from_first(lambda: find_checkpoint(Path(str(cfg.checkpoint.init_from))))
        if problem := damage(folder, ranks):
            raise UserError(f"checkpoint.init_from: {folder} is damaged: {problem}")
        _check_parent(folder, start)
        ranks.together(lambda: load_weights(StoredTensors(folder), state.weights))
    elif cfg.model.path and cfg.model.pretrained:
        with announced(f"loading the weights of {cfg.model.path}"):
            state.weights.fill(pretrained_weights(fetch(cfg.model.path, WEIGHT_FILES), model, cfg.seed))
    else:
        with announced("drawing the first weights"):
            state.weights.fill(random_weights(model.arch, cfg.seed))


def _check_parent(folder: Path, start: Start) -> None:
    """`checkpoint.init_from` takes the same weights, with another context if the config says so."""
    job, free = start.job, []
    old, new, fields = saved_identity(folder), identity(start.inputs.model, job.cfg), job.cfg.model.config
    if old["rope"] and new["rope"]:
        free.append("max_positions")
        # A step back is likelier an override of the parent's that was left out, unless it is typed.
        shortens = any(new["rope"].get(key, 1) < old["rope"].get(key, 1) for key in ("rope_theta", "factor"))
        is_typed = any(key.startswith("model.config.rope_parameters") for key in job.typed)
        free += ["rope"] if is_typed or ("rope_parameters" in fields and not shortens) else []
    free += ["attention.window"] if WINDOW_FIELDS & fields.keys() else []
    fix = "Choose the model and tokenizer that it was trained with."
    check_same_model(old, new | {key: old[key] for key in free}, f"{folder} holds another model", fix)
    log.info("starting from the weights of %s", folder)
    for key, change in differences(old, new).items():
        log.warning("  changed %s: %s", key, change)
