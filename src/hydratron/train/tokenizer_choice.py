"""Which tokenizer a run takes: the one that is named, else the model's own, else its preset's."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hydratron.config.schema import Config
from hydratron.data import load_tokenizer, needs_tokenizer
from hydratron.errors import UserError
from hydratron.model.pretrained.configs import text_fields
from hydratron.model.pretrained.hub import Download, Fetch
from hydratron.run.checkpoints import MODEL_FILES, read_state

log = logging.getLogger(__name__)

_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LEAST_SHARED = 0.9  # of the ids; a chat model's tokenizer renames a few of its base model's


def choose_tokenizer(
    cfg: Config, source: Path | None, checkpoint: Path | None, parent: Path | None, fetch: Fetch
) -> Any:
    """`source` is a transformers model's folder, `checkpoint` the run's own, `parent` its init_from."""
    name = cfg.data.tokenizer or (str(source) if _has_tokenizer(source) else None)
    if name is None and not needs_tokenizer(cfg.data):
        return None
    if not (name := name or cfg.model.tokenizer):
        model = cfg.model.path or "the model"
        raise UserError(f"text needs a tokenizer, and {model} has none; set data.tokenizer")

    trained_with = source if cfg.model.pretrained else None
    if earlier := checkpoint or parent:
        trained_with, stored = earlier / MODEL_FILES, read_state(earlier)["config"]
        had = stored["data"]["tokenizer"] or stored["model"]["tokenizer"]
        if name == had == "demo" and _has_tokenizer(trained_with):
            name = str(trained_with)  # another build of Python would train another one

    tokenizer = load_tokenizer(
        str(source) if name == cfg.model.path else _local(name, fetch), cfg.data.cache_dir
    )
    if not checkpoint and name != str(trained_with) and _has_tokenizer(trained_with):
        _warn_if_foreign(tokenizer, name, str(trained_with))
    return tokenizer


def token_ids(cfg: Config, source: Path | None, tokenizer: Any) -> dict[str, int | None]:
    """The config's special ids for this tokenizer. Empty where those of `source` still hold."""
    if source and _keeps_its_ids(cfg, source, tokenizer):
        return {}
    # No padding id, as its embedding would never train, and tokenizers often pad with end-of-text.
    return {name: getattr(tokenizer, name, None) for name in _SPECIAL_IDS} | {"pad_token_id": None}


def _local(name: str, fetch: Fetch) -> str:
    if name == "demo" or name.startswith(("/", ".", "~")) or Path(name).exists():
        return name
    try:
        return str(fetch(Download("data.tokenizer", name)))
    except UserError as error:
        raise UserError(f"The tokenizer {name} cannot be loaded: {error}") from None


def _keeps_its_ids(cfg: Config, source: Path, tokenizer: Any) -> bool:
    saved = text_fields(source)
    if tokenizer is None:
        asked = cfg.model.vocab_size or cfg.model.config.get("vocab_size")
        return asked in (None, saved.get("vocab_size"))
    if _has_tokenizer(source):
        if cfg.data.tokenizer is None:
            return True
        with suppress(UserError):  # that one cannot be loaded, which may be why another was named
            own = load_tokenizer(str(source))
            ids = {
                id for name in _SPECIAL_IDS for id in np.ravel(saved.get(name, [])).tolist() if id is not None
            }
            before, after = (
                {id: token for token, id in each.get_vocab().items()} for each in (own, tokenizer)
            )
            return all(before.get(id) == after.get(id) for id in {*ids, own.eos_token_id})
    return cfg.model.pretrained


def _warn_if_foreign(tokenizer: Any, name: str, trained_with: str) -> None:
    with suppress(UserError):  # that one cannot be loaded, which may be why another was named
        theirs = load_tokenizer(trained_with).get_vocab().items()
        if len(theirs & tokenizer.get_vocab().items()) < _LEAST_SHARED * len(theirs):
            log.warning("the weights know another tokenizer's ids than %s's: see %s", name, trained_with)


def _has_tokenizer(folder: Path | None) -> bool:
    return folder is not None and any((folder / name).exists() for name in _FILES)
