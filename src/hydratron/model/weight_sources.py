"""The two sources of a new run's weights: a seed, and a transformers model's safetensors files.

Both fill in one tile of a tensor at a time, so each rank draws or reads only what it holds.
"""

import json
import logging
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from hydratron.errors import JSON_ERRORS, UserError
from hydratron.model.architecture import Architecture
from hydratron.model.description import Description
from hydratron.model.shards import Tile
from hydratron.model.tensors import TensorSpec

WeightSource = Callable[[TensorSpec, Tile, torch.Tensor], None]

log = logging.getLogger(__name__)

_ROWS_PER_SEED = 256
# Constants that older releases of transformers saved beside the weights.
_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")


def random_weights(arch: Architecture, seed: int) -> WeightSource:
    """Each block of rows has its own generator, keyed by its place in the whole model."""

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        if spec.init in ("ones", "zeros"):
            out.fill_(spec.init == "ones")
        if spec.init not in ("normal", "residual"):
            return
        std = arch.init_std / math.sqrt(2 * len(arch.layers) if spec.init == "residual" else 1)
        place = (() if spec.layer is None else (spec.layer,)) + tile.expert
        (top, left), (rows, columns) = tile.offsets, tile.shape
        for first in range(top - top % _ROWS_PER_SEED, top + rows, _ROWS_PER_SEED):
            low, high = max(first, top), min(first + _ROWS_PER_SEED, top + rows)
            generator = np.random.default_rng([seed, zlib.crc32(spec.key.encode()), *place, first])
            block = generator.standard_normal((high - first, *spec.columns), dtype=np.float32)
            out[low - top : high - top] = torch.from_numpy(block[low - first :, left : left + columns] * std)

    return fill


def pretrained_weights(folder: Path, model: Description, seed: int) -> WeightSource:
    """A tensor of the user's own sublayers is read if the files have one of its name and shape."""
    found, fresh = _match_tensors(folder, model.standard), random_weights(model.arch, seed)
    wanted = model.arch.named_tensors
    stored = {
        name: each for name, each in found.items() if name in wanted and _shape(each) == wanted[name].shape
    }
    for fate, names in ("start anew", wanted.keys() - stored), ("are left out", found.keys() - stored):
        if names:
            kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
            log.info("With your own sublayers, %d tensor(s) %s: %s", len(names), fate, ", ".join(kinds))

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        for named in spec.named_tensors(tile.expert):
            for part, index in tile.overlaps(named):
                target = part.view(out.view(-1), tile.start)
                if (source := stored.get(named.name)) is None:
                    fresh(spec, part, target)
                else:
                    target.copy_(source[index[::-1]].T if spec.transposed else source[index])

    return fill


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.get_shape())


def _match_tensors(folder: Path, arch: Architecture) -> dict[str, Any]:
    """Lazy slices of the files' tensors, which must be exactly the ones that the config describes."""
    wanted = {name: named.shape for name, named in arch.named_tensors.items()}
    embedding, output = (f"{arch.naming.modules[role][0]}.weight" for role in ("embedding", "output"))
    base = embedding.split(".")[0] + "."  # a model saved without its head lacks this prefix
    found = {
        base + name if base + name in wanted else name: tensor
        for name, tensor in _open_files(folder).items()
        if not _BUFFERS.search(name)
    }
    if arch.tied and output in found:
        head = found.pop(output)
        if embedding in found and not torch.equal(head[:], found[embedding][:]):
            raise UserError(
                f"{folder} ties its embeddings but holds a different {output}; "
                "add +model.config.tie_word_embeddings=false to train both"
            )
        found.setdefault(embedding, head)
    problems = [f"missing: {name}" for name in wanted if name not in found]
    for name, tensor in found.items():
        if name not in wanted:
            problems.append(f"unexpected: {name}")
        elif (shape := _shape(tensor)) != wanted[name]:
            problems.append(f"{name} has the shape {shape}, not {wanted[name]}")
    if problems:
        more = [f"and {len(problems) - 8} more"] if len(problems) > 8 else []
        raise UserError(
            "\n  ".join([f"the weights in {folder} do not fit the config:", *problems[:8], *more])
        )
    return found


def _open_files(folder: Path) -> dict[str, Any]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if not single.exists() and not index.exists():
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are not loaded: save the model again with "
            "transformers, or set model.pretrained=false to take the architecture alone."
        )
    tensors: dict[str, Any] = {}
    path = index
    try:
        names = [single.name] if single.exists() else json.loads(index.read_bytes())["weight_map"].values()
        for name in sorted(set(names)):
            file = safe_open(path := folder / name, "pt")
            tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, *JSON_ERRORS, KeyError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({error}); download or copy it again") from None
    return tensors
