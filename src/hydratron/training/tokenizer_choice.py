"""Which tokenizer a run takes: the one that is named, else the model's own, else its preset's."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydratron.checkpoint.folder import MODEL_FILES, find_checkpoint, read_state
from hydratron.config.schema import Config
from hydratron.data import load_tokenizer, needs_tokenizer
from hydratron.errors import UserError

log = logging.getLogger(__name__)

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_LEAST_SHARED = 0.9  # of the ids; a chat model's tokenizer renames a few of its base model's


def choose_tokenizer(cfg: Config, source: Path | None, checkpoint: Path | None) -> Any:
    """`source` is a transformers model's folder, and `checkpoint` one of the run's own."""
    name = cfg.data.tokenizer or (str(source) if _has_tokenizer(source) else None)
    if name is None and not needs_tokenizer(cfg.data):
        return None
    if not (name := name or cfg.model.tokenizer):
        model = cfg.model.path or "the model"
        raise UserError(f"text needs a tokenizer, and {model} has none; set data.tokenizer")

    trained_with = source if cfg.model.pretrained else None
    with suppress(UserError, OSError, ValueError, KeyError):  # init_from is checked when it is loaded
        if earlier := checkpoint or (
            cfg.checkpoint.init_from and find_checkpoint(Path(cfg.checkpoint.init_from))
        ):
            trained_with, stored = earlier / MODEL_FILES, read_state(earlier)["config"]
            had = stored["data"]["tokenizer"] or stored["model"]["tokenizer"]
            if name == had == "demo" and _has_tokenizer(trained_with):
                name = str(trained_with)  # another build of Python would train another one

    tokenizer = load_tokenizer(name, cfg.data.cache_dir)
    if not checkpoint and name != str(trained_with) and _has_tokenizer(trained_with):
        _warn_if_foreign(tokenizer, name, str(trained_with))
    return tokenizer


def _warn_if_foreign(tokenizer: Any, name: str, trained_with: str) -> None:
    with suppress(UserError):  # that one cannot be loaded, which may be why another was named
        theirs = load_tokenizer(trained_with).get_vocab().items()
        if len(theirs & tokenizer.get_vocab().items()) < _LEAST_SHARED * len(theirs):
            log.warning("the weights know another tokenizer's ids than %s's: see %s", name, trained_with)


def _has_tokenizer(folder: Path | None) -> bool:
    return folder is not None and any((folder / name).exists() for name in _FILES)
