"""Where each of this rank's parameters lies in the whole model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydratron.model.tensors import NamedTensor, TensorSpec

Index = tuple[slice, ...]


class Tile(NamedTuple):
    """A rectangle of one layer's or expert's tensor, held by consecutive elements of a parameter."""

    expert: tuple[int, ...]  # its number, or empty
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, flat: Tensor, first: int = 0) -> Tensor:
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
            yield Tile(self.expert, offsets, shape[: len(self.shape)], at)
            at += math.prod(shape)

    def overlaps(self, named: NamedTensor) -> Iterator[tuple["Tile", Index]]:
        """The parts of it that belong to one of transformers' tensors, each with its place in `as_rows`."""
        top, bottom = self.offsets[0], self.offsets[0] + self.shape[0]
        columns = [slice(at, at + size) for at, size in zip(self.offsets[1:], self.shape[1:], strict=True)]
        for span in named.spans if named.expert == self.expert else ():
            if (low := max(span.row, top)) < (high := min(span.row + span.rows, bottom)):
                start = self.start + (low - top) * math.prod(self.shape[1:])
                part = Tile(self.expert, (low, *self.offsets[1:]), (high - low, *self.shape[1:]), start)
                yield part, (slice(low - span.row + span.part_row, high - span.row + span.part_row), *columns)


@dataclass(eq=False)
class ParamShard:
    """One parameter of this rank, and the range of its elements that the rank updates and saves."""

    param: Any
    spec: TensorSpec
    tiles: list[Tile]
    start: int
    stop: int  # the range is all of it, unless ZeRO-1 shares it among replicas
    is_copy: bool  # another tensor-parallel rank or pipeline stage has the same values, and answers for them
    is_owner: bool  # of all ranks that hold the range, this one counts it in the norm and saves it
    master: Tensor | None = None  # the range in fp32, where the parameter is bf16
    moments: dict[str, Tensor] = field(default_factory=dict)  # the optimizer's state for the range

    @property
    def flat(self) -> Tensor:
        return self.param.detach().view(-1)

    @property
    def weights(self) -> Tensor:
        return self.flat[self.start : self.stop]

    @property
    def precise(self) -> Tensor:
        return self.weights if self.master is None else self.master

    @property
    def grad(self) -> Tensor:
        return self.param.main_grad.view(-1)[self.start : self.stop]

    def own_tiles(self) -> Iterator[Tile]:
        return (part for tile in self.tiles for part in tile.within(self.start, self.stop))

    def views(self, named: NamedTensor, values: Tensor) -> Iterator[tuple[Tensor, Index]]:
        """`values` has one for each element of the range. Yields those of `named`, and their place in it."""
        for tile in self.own_tiles():
            yield from ((part.view(values, self.start), index) for part, index in tile.overlaps(named))


def dtype_of(spec: TensorSpec, precision: torch.dtype) -> torch.dtype:
    return getattr(torch, spec.dtype) if spec.dtype else precision


def tiles_of(spec: TensorSpec, local: tuple[int, ...], tp_rank: int, ep_rank: int) -> list[Tile]:
    """`local` is the shape of the rank's parameter."""
    origin = (0,) * len(spec.shape)
    if spec.experts:
        size = math.prod(spec.shape)
        return [Tile((ep_rank * local[0] + n,), origin, spec.shape, n * size) for n in range(local[0])]
    if spec.split is None:
        return [Tile((), origin, spec.shape, 0)]
    if spec.split == 1:
        return [Tile((), (0, tp_rank * local[1]), local, 0)]
    # A rank has whole query groups, but its own slice of both the gate and the up projection.
    sections = (sum(spec.parts),) if spec.query_groups else spec.parts
    rows, tiles = local[0] // len(sections), []
    for n, section in enumerate(sections):
        real_rows = min(rows, section - tp_rank * rows)  # fewer where the vocabulary is padded
        if real_rows > 0:
            offsets = n * section + tp_rank * rows, *origin[1:]
            tiles.append(Tile((), offsets, (real_rows, *spec.columns), n * rows * math.prod(local[1:])))
    return tiles
