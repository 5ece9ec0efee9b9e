"""Where each of this rank's parameters lies in the whole model."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state as mpu

from hydratron.model.architecture import Architecture
from hydratron.model.tensors import LAYERS, TensorSpec, tensor_specs

# Where a module's name differs from the key under which Megatron stores it.
_RENAMED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "experts.linear_fc": "experts.experts.linear_fc",
}


class Tile(NamedTuple):
    """A rectangle of one layer's or expert's tensor, held by consecutive elements of a parameter."""

    place: tuple[int, ...]  # layer, then expert
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, flat: torch.Tensor, first: int = 0) -> torch.Tensor:
        """`flat` holds the parameter's elements from `first` on."""
        return flat[self.start - first : self.stop - first].view(self.shape)

    def within(self, start: int, stop: int) -> Iterator["Tile"]:
        """The rectangles that these elements fill: the end of a row, whole rows, the beginning of a row."""
        at, stop = max(start, self.start), min(stop, self.stop)
        width = math.prod(self.shape[1:])
        while at < stop:
            row, column = divmod(at - self.start, width)
            whole_rows = 0 if column else (stop - at) // width
            shape = (whole_rows, width) if whole_rows else (1, min(width - column, stop - at))
            offsets = tuple(base + more for base, more in zip(self.offsets, (row, column), strict=False))
            yield Tile(self.place, offsets, shape[: len(self.shape)], at)
            at += math.prod(shape)


@dataclass(frozen=True)
class ParamShard:
    param: torch.nn.Parameter
    spec: TensorSpec
    tiles: list[Tile]
    is_copy: bool  # another tensor-parallel rank or pipeline stage has the same values, and speaks for them


def find_shards(chunks: Sequence[Any], arch: Architecture) -> list[ParamShard]:
    specs = {spec.key: spec for spec in tensor_specs(arch)}
    shards = []
    for chunk in chunks:
        for name, param in chunk.named_parameters():
            layer: tuple[int, ...] = ()
            if match := re.match(rf"{LAYERS}(\d+)\.(.*)", name):
                layer = (chunk.decoder.layers[int(match[1])].layer_number - 1,)
                name = LAYERS + match[2]
            for old, new in _RENAMED.items():
                name = name.replace(old, new)
            tied_copy = name == "output_layer.weight" and arch.tied
            spec = specs["embedding.word_embeddings.weight" if tied_copy else name]
            replicated = (
                spec.split is None and not spec.is_expert and mpu.get_tensor_model_parallel_rank() > 0
            )
            shards.append(ParamShard(param, spec, _tiles(spec, layer, param.shape), tied_copy or replicated))
    return shards


def _tiles(spec: TensorSpec, layer: tuple[int, ...], local: torch.Size) -> list[Tile]:
    origin, tp_rank = (0,) * len(spec.shape), mpu.get_tensor_model_parallel_rank()
    if spec.is_expert:
        first, size = mpu.get_expert_model_parallel_rank() * local[0], math.prod(spec.shape)
        return [Tile((*layer, first + n), origin, spec.shape, n * size) for n in range(local[0])]
    if spec.split is None:
        return [Tile(layer, origin, spec.shape, 0)]
    if spec.split == 1:
        return [Tile(layer, (0, tp_rank * local[1]), tuple(local), 0)]
    # A rank has whole query groups, but its own slice of both the gate and the up projection.
    sections = (sum(spec.parts),) if spec.groups else spec.parts
    rows, tiles = local[0] // len(sections), []
    for n, section in enumerate(sections):
        real_rows = min(rows, section - tp_rank * rows)  # fewer where the vocabulary is padded
        if real_rows > 0:
            offsets = n * section + tp_rank * rows, *origin[1:]
            tiles.append(Tile(layer, offsets, (real_rows, *spec.columns), n * rows * math.prod(local[1:])))
    return tiles
