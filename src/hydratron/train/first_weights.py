"""Where a start's weights come from: its own checkpoint, another run, a pretrained model, or the seed."""

import logging
from functools import partial
from pathlib import Path

from hydratron.checkpoint.carried import carried_from_checkpoint, carried_from_model
from hydratron.checkpoint.chunks import StoredTensors
from hydratron.checkpoint.load import damage, load_weights
from hydratron.checkpoint.state import TrainState
from hydratron.config.compose import differences, flatten
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.description import Description
from hydratron.model.overrides import WINDOW_FIELDS
from hydratron.model.parallel import DTYPES
from hydratron.model.weight_sources import WeightSource, pretrained_weights, random_weights
from hydratron.run.checkpoints import MODEL_FILES
from hydratron.run.folder import find_checkpoint
from hydratron.run.resume import check_same_model, log_changes
from hydratron.train.downloads import fetch_once
from hydratron.train.inputs import identity, model_download, saved_identity
from hydratron.train.start import Start
from hydratron.waiting import announced

log = logging.getLogger(__name__)


def set_weights(start: Start, state: TrainState) -> dict[str, bytes]:
    """Also gives the first rank the files of what travels with the weights."""
    cfg, model, ranks = start.job.cfg, start.inputs.model, state.ranks
    if start.checkpoint:
        state.load(start.checkpoint, start.state)
        log_changes(start.checkpoint, start.changes)
        carried = partial(carried_from_checkpoint, start.checkpoint / MODEL_FILES)
    elif cfg.checkpoint.init_from:
        folder = ranks.from_first(lambda: find_checkpoint(Path(str(cfg.checkpoint.init_from))))
        if problem := damage(folder, ranks):
            raise UserError(f"checkpoint.init_from: {folder} is damaged: {problem}")
        _check_parent(folder, start)
        ranks.together(lambda: load_weights(StoredTensors(folder), state.weights))
        carried = partial(carried_from_checkpoint, folder / MODEL_FILES)
    elif start.inputs.folder and cfg.model.pretrained:
        with announced(f"loading the weights of {cfg.model.path}"):
            folder = fetch_once(ranks, model_download(cfg).weights(start.inputs.folder))
            state.weights.fill(_pretrained(folder, model, cfg.seed, start.precision))
        carried = partial(carried_from_model, folder, model.arch)
    else:
        with announced("drawing the first weights"):
            state.weights.fill(_random(model, cfg.seed))
        return {}
    return carried() if ranks.rank == 0 else {}


def _pretrained(folder: Path, model: Description, seed: int, precision: str) -> WeightSource:
    if isinstance(model.arch, Architecture) and isinstance(model.standard, Architecture):
        return pretrained_weights(folder, model.arch, model.standard, seed)
    from hydratron.model.hf import weight_sources

    return weight_sources.pretrained_weights(folder, model.hf_config, model.arch, DTYPES[precision])


def _random(model: Description, seed: int) -> WeightSource:
    if isinstance(model.arch, Architecture):
        return random_weights(model.arch, seed)
    from hydratron.model.hf import weight_sources

    return weight_sources.random_weights(model.hf_config, model.natively(), seed)


def _check_parent(folder: Path, start: Start) -> None:
    """`checkpoint.init_from` takes the same weights, with another context if the config says so."""
    job, free = start.job, []
    old, new, fields = saved_identity(folder), identity(start.inputs.model, job.cfg), job.cfg.model.config
    if old["rope"] and new["rope"]:
        free.append("max_positions")
        # A step back is likelier an override of the parent's that was left out, unless it is typed.
        before, after = (dict(flatten(each["rope"])) for each in (old, new))
        reaches = (key for key in before if key.split(".")[-1] in ("rope_theta", "factor"))
        shortens = any((after.get(key) or 1) < (before[key] or 1) for key in reaches)
        is_typed = any(key.startswith("model.config.rope_parameters") for key in job.typed)
        free += ["rope"] if is_typed or ("rope_parameters" in fields and not shortens) else []
    free += ["attention.window", *WINDOW_FIELDS] if WINDOW_FIELDS & fields.keys() else []
    fix = "Choose the model and tokenizer that it was trained with."
    check_same_model(old, new | {key: old.get(key) for key in free}, f"{folder} holds another model", fix)
    log.info("starting from the weights of %s", folder)
    for key, change in differences(old, new).items():
        log.warning("  changed %s: %s", key, change)
