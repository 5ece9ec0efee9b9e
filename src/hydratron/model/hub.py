"""A transformers model's folder, on this machine or from the hub."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydratron.errors import JSON_ERRORS, UserError
from hydratron.run.folder import RunFolder

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def fetch(path: str, patterns: list[str]) -> Path:
    """A model's folder. From the hub, only the top-level files that match are downloaded."""
    if RunFolder(Path(path)).checkpoints.is_dir() and not Path(path, "config.json").exists():
        raise UserError(f"model.path={path} is a run. Name what `hydratron export` makes of it.")
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists() or path.startswith(("/", ".", "~")) or path.count("/") > 1:
        raise UserError(f"model.path={path} is not a folder; name the one that holds config.json")
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    try:
        quiet = patterns is SMALL_FILES or os.environ.get("LOCAL_RANK", "0") != "0"
        quiet = quiet or isinstance(try_to_load_from_cache(path, "model.safetensors"), str)
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(path, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises many kinds, with no common base
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"model.path={path} is neither a folder nor a model that the hub serves to you ({reason}). "
            "Check the spelling, and use `hf auth login` for a gated model."
        ) from None


def read_config(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no config.json, so it is not a transformers model") from None
    except JSON_ERRORS as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UserError(f"{path} must hold a JSON object")
    return fields
