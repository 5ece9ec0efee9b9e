"""The two sources of a new run's weights: a seed, and a transformers model's safetensors files.

Both fill in one tile of a tensor at a time, so each rank draws or reads only what it holds.
"""

import logging
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from hydratron.model.architecture import Architecture
from hydratron.model.pretrained.contents import OLD_BUFFERS, read_contents, refuse_mismatches, untied
from hydratron.model.pretrained.files import FileTensor
from hydratron.model.shards import Tile
from hydratron.model.tensors import NamedTensor, TensorSpec

WeightSource = Callable[[TensorSpec, Tile, torch.Tensor], None]

log = logging.getLogger(__name__)

_ROWS_PER_SEED = 256


def random_weights(arch: Architecture, seed: int) -> WeightSource:
    """Each block of rows has its own generator, keyed by its place in the whole model."""

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        if spec.init in ("ones", "zeros"):
            out.fill_(spec.init == "ones")
        place = (() if spec.layer is None else (spec.layer,)) + tile.expert
        key = [seed, zlib.crc32(spec.key.encode()), *place]
        if spec.init == "log_uniform":  # Mamba's rates of decay
            rates = np.random.default_rng(key).uniform(1, 16, spec.shape)
            out.copy_(torch.from_numpy(np.log(rates)).narrow(0, tile.offsets[0], tile.shape[0]))
        if spec.init not in ("normal", "residual"):
            return
        std = arch.init_std / math.sqrt(2 * len(arch.layers) if spec.init == "residual" else 1)
        (top, left), (rows, columns) = tile.offsets, tile.shape
        for first in range(top - top % _ROWS_PER_SEED, top + rows, _ROWS_PER_SEED):
            low, high = max(first, top), min(first + _ROWS_PER_SEED, top + rows)
            generator = np.random.default_rng([*key, first])
            block = generator.standard_normal((high - first, *spec.columns), dtype=np.float32)
            out[low - top : high - top] = torch.from_numpy(block[low - first :, left : left + columns] * std)

    return fill


def whole_random_weights(arch: Architecture, seed: int) -> dict[str, torch.Tensor]:
    """The same, as whole tensors under transformers' names."""
    fill, tensors = random_weights(arch, seed), {}
    for spec, expert in ((each, index) for each in arch.tensors for index in each.expert_indices):
        tile = Tile(expert, (0,) * len(spec.shape), spec.shape, 0)
        fill(spec, tile, fused := torch.empty(spec.shape))
        for named in spec.named_tensors(expert):
            tensors[named.name] = torch.empty(named.shape)
            for part, index in tile.overlaps(named):
                named.as_rows(tensors[named.name])[index] = part.view(fused.view(-1))
    return tensors


def pretrained_weights(folder: Path, arch: Architecture, standard: Architecture, seed: int) -> WeightSource:
    """A tensor of the user's own sublayers is read if the files have one of its name and shape."""
    found, fresh, wanted = _match_tensors(folder, standard), random_weights(arch, seed), arch.named_tensors
    stored = {
        name: each for name, each in found.items() if name in wanted and each.shape == wanted[name].shape
    }
    for fate, names in ("start anew", wanted.keys() - stored), ("are left out", found.keys() - stored):
        if names:
            kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
            log.info("With your own sublayers, %d tensor(s) %s: %s", len(names), fate, ", ".join(kinds))

    def fill(spec: TensorSpec, tile: Tile, out: torch.Tensor) -> None:
        for named in spec.named_tensors(tile.expert):
            parts = list(tile.overlaps(named))
            rows = named.as_rows(stored[named.name].read()) if parts and named.name in stored else None
            for part, index in parts:
                target = part.view(out.view(-1), tile.start)
                fresh(spec, part, target) if rows is None else target.copy_(rows[index])

    return fill


def _match_tensors(folder: Path, arch: Architecture) -> dict[str, FileTensor]:
    """The files' tensors, which must be exactly the ones that the config describes."""
    wanted = {name: named.shape for name, named in arch.named_tensors.items()}
    embedding, output = (f"{arch.naming.modules[role][0]}.weight" for role in ("embedding", "output"))
    base = embedding.split(".")[0] + "."  # a model saved without its head lacks this prefix
    found = {
        base + name if base + name in wanted else name: tensor
        for name, tensor in read_contents(folder).own.items()
        if not OLD_BUFFERS.search(name)
    }
    if arch.tied and output in found:
        head = found.pop(output)
        if embedding in found and not torch.equal(head.read(), found[embedding].read()):
            raise untied(folder, output)
        found.setdefault(embedding, head)
    for spec in (spec for spec in arch.tensors if spec.experts and spec.aliases[0] in found):
        if found[spec.aliases[0]].shape == (spec.experts, *spec.shape[:: -1 if spec.transposed else 1]):
            stack = found.pop(spec.aliases[0])
            found |= {named.name: _one_of(stack, named) for named in spec.named_tensors()}
    problems = [f"missing: {name}" for name in wanted if name not in found]
    for name, tensor in found.items():
        if name not in wanted:
            problems.append(f"unexpected: {name}")
        elif tensor.shape != wanted[name]:
            problems.append(f"{name} has the shape {tensor.shape}, not {wanted[name]}")
    refuse_mismatches(folder, problems)
    return found


def _one_of(stack: FileTensor, named: NamedTensor) -> FileTensor:
    """From a tensor that holds all experts."""
    first = named.spans[0].row
    return FileTensor(
        named.shape, stack.dtype, lambda: stack.read(*named.expert)[first : first + named.shape[0]]
    )
