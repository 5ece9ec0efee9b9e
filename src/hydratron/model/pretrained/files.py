"""The tensors in a folder's safetensors files. None is read until it is asked for, and then it is mapped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hydratron.errors import JSON_ERRORS, UserError
from hydratron.model.pretrained.hub import INDEX_FILE, OFFLINE_FIX, SINGLE_FILE


class FileTensor(NamedTuple):
    """`read()` gives all of it, and `read(n)` its nth slice, such as one expert."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors names it, or "quantized"
    read: Callable[..., Tensor]


def open_tensors(folder: Path) -> dict[str, FileTensor]:
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    from_hub = f" If it comes from the hub: {OFFLINE_FIX}" * (folder.parent.name == "snapshots")
    if not single.exists() and not index.exists():
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are not loaded: save the model again with "
            f"transformers, or set model.pretrained=false to take the architecture alone.{from_hub}"
        )
    tensors: dict[str, FileTensor] = {}
    path = index
    try:
        names = [single.name] if single.exists() else json.loads(index.read_bytes())["weight_map"].values()
        for name in sorted(set(names)):
            file = safe_open(path := folder / name, "pt")
            tensors |= {key: _lazy(file.get_slice(key)) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, *JSON_ERRORS, KeyError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({error}); download or copy it again.{from_hub}") from None
    return tensors


def _lazy(part: Any) -> FileTensor:
    return FileTensor(tuple(part.get_shape()), part.get_dtype(), lambda *index: part[...][index])
