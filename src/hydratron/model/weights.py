"""The two sources of a new run's weights: a seed, and a transformers model's safetensors files.

Both fill in one tile of a tensor at a time, so each rank draws or reads only what it holds.
"""

import json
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
from hydratron.model.tensors import TensorSpec, named_tensors, tensor_specs

WeightSource = Callable[[TensorSpec, Tile, torch.Tensor], None]

WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_ROWS_PER_SEED = 256
# Constants that older releases of transformers saved beside the weights.
_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")


def random_weights(arch: Architecture, seed: int) -> WeightSource:
    """Each block of rows has its own generator, keyed by its place in the whole model."""

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        if not spec.columns:
            out.fill_(1.0 if spec.kind == "weight" else 0.0)
            return
        writes_to_residual = spec.role in ("proj", "fc2", "expert_fc2")
        std = arch.init_std / math.sqrt(2 * arch.layers if writes_to_residual else 1)
        (top, left), (rows, columns) = tile.offsets, tile.shape
        for first in range(top - top % _ROWS_PER_SEED, top + rows, _ROWS_PER_SEED):
            low, high = max(first, top), min(first + _ROWS_PER_SEED, top + rows)
            generator = np.random.default_rng([seed, zlib.crc32(spec.key.encode()), *tile.place, first])
            block = generator.standard_normal((high - first, *spec.columns), dtype=np.float32)
            out[low - top : high - top] = torch.from_numpy(block[low - first :, left : left + columns] * std)

    return fill


def pretrained_weights(folder: Path, model: Description) -> WeightSource:
    stored = _match_tensors(folder, model)

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        top, bottom = tile.offsets[0], tile.offsets[0] + tile.shape[0]
        columns = [slice(at, at + size) for at, size in zip(tile.offsets[1:], tile.shape[1:], strict=True)]
        for tensor in named_tensors(model.family, spec, tile.place):
            for span in tensor.spans:
                low, high = max(span.row, top), min(span.row + span.rows, bottom)
                if low < high:
                    rows = slice(low - span.row + span.part_row, high - span.row + span.part_row)
                    source = stored[tensor.name]
                    values = source[(*columns, rows)].T if tensor.transposed else source[(rows, *columns)]
                    out[low - top : high - top] = values

    return fill


def _match_tensors(folder: Path, model: Description) -> dict[str, Any]:
    """Lazy slices of the files' tensors, which must be exactly the ones that the config describes."""
    wanted = {
        tensor.name: tensor.shape[::-1] if tensor.transposed else tensor.shape
        for spec in tensor_specs(model.arch)
        for index in spec.indices()
        for tensor in named_tensors(model.family, spec, index)
    }
    embedding, output = (f"{model.family.modules[role][0]}.weight" for role in ("embedding", "output"))
    base = embedding.split(".")[0] + "."  # a model saved without its head lacks this prefix
    found = {
        base + name if base + name in wanted else name: tensor
        for name, tensor in _open_files(folder).items()
        if not _BUFFERS.search(name)
    }
    if model.arch.tied and output in found:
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
        elif (shape := tuple(tensor.get_shape())) != wanted[name]:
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
