"""A transformers model's folder, on this machine or from the hub."""

import glob
import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from hydratron.config.redaction import redact
from hydratron.errors import JSON_ERRORS, UserError
from hydratron.run.folder import RunFolder

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.codes")
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_OTHER_FORMATS = ["*/*.json", "*/*.txt", "*/*.model"]  # such as onnx/ and original/
_LONGEST_WAIT = 24 * 3600  # seconds
OFFLINE_FIX = (
    "On a machine without internet, first run `hydratron prepare` with the same overrides on one that has "
    "it and shares HF_HOME."
)


class Download(NamedTuple):
    """Some files of a folder or of a hub repository."""

    key: str  # of the config, for messages
    name: str
    revision: str | None = None
    patterns: tuple[str, ...] = SMALL_FILES

    def weights(self, folder: Path) -> "Download":
        """Those of the commit that `folder` holds, even if the branch has moved since."""
        if Path(self.name).is_dir():
            return self
        index = read_config(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else {}
        shards = sorted(set(index.get("weight_map", {}).values()))
        return self._replace(revision=folder.name, patterns=(SINGLE_FILE, *map(glob.escape, shards)))


Fetch = Callable[[Download], Path]


def fetch(wanted: Download, cached_only: bool = False) -> Path:
    """The folder that holds the files. The hub's cache names it after its commit."""
    key, name, revision, patterns = wanted
    path = Path(name)
    if RunFolder(path).checkpoints.is_dir() and not (path / "config.json").exists():
        raise UserError(f"{key}={name} is a run. Name what `hydratron export` makes of it.")
    if path.is_dir():
        if revision:
            raise UserError(f"model.revision is for a hub id, and {name} is a folder; drop it")
        return path
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}={name} is not a folder; name the one that holds config.json")
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    # Some mirrors ask for a timeout of years, which overflows in the hub's client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    files: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": _OTHER_FORMATS}
    try:
        is_cached = isinstance(try_to_load_from_cache(name, patterns[-1], revision=revision), str)
        with disable_progress_bars() if patterns == SMALL_FILES or is_cached else nullcontext():
            return Path(snapshot_download(name, revision=revision, local_files_only=cached_only, **files))
    except Exception as error:  # the hub's client raises many kinds, with no common base
        raise UserError(redact(_explained(wanted, error))) from None


def _explained(wanted: Download, error: Exception) -> str:
    from huggingface_hub import errors

    subject, reason = f"{wanted.key}={wanted.name}", str(error).strip().splitlines()[0]
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{subject} has no branch, tag or commit {wanted.revision!r}; check model.revision"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{subject} is not in the cache, and the hub is out of reach. {OFFLINE_FIX}"
    return (
        f"{subject} is neither a folder nor a model that the hub serves to you ({reason}). "
        "Check the spelling, and use `hf auth login` for a gated model."
    )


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
