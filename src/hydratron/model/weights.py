"""A model's weights on this rank, however they are cut. They need no optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from hydratron.config.compose import did_you_mean
from hydratron.errors import UserError
from hydratron.model.blueprint import Blueprint
from hydratron.model.shards import ParamShard, tiles_of
from hydratron.model.tensors import NamedTensor, TensorSpec
from hydratron.model.weight_sources import WeightSource


class Weights:
    """`names`, `get` and `set` deal in whole tensors, named and shaped as in transformers' files."""

    def __init__(self, chunks: Sequence[Any], arch: Blueprint, device: torch.device) -> None:
        self.arch, self.device = arch, device
        params = (param for chunk in chunks for param in chunk.parameters())
        self.shards = [_shard(param, number) for number, param in enumerate(params)]
        self.version = 0  # counts the changes that no optimizer made
        self._by_spec: dict[TensorSpec, list[ParamShard]] = defaultdict(list)
        for shard in self.shards:
            self._by_spec[shard.spec].append(shard)

    @property
    def names(self) -> list[str]:
        return list(self.arch.named_tensors)

    def get(self, name: str) -> Tensor:
        """A copy in fp32. Every rank must ask for it, and every rank gets it."""
        whole = self.own_part(self._named(name), lambda shard: shard.precise)
        dist.all_reduce(whole)
        return whole

    def set(self, name: str, value: Tensor) -> None:
        """Every rank must pass the same value."""
        if tuple(value.shape) != (named := self._named(name)).shape:
            raise UserError(f"{name} has the shape {named.shape}, not {tuple(value.shape)}")
        rows = named.as_rows(value.detach().contiguous())
        for shard in self.shards_of(named.spec):
            for part, index in (each for tile in shard.tiles for each in tile.overlaps(named)):
                part.view(shard.flat).copy_(rows[index])
        self.update_range(named, value.detach().contiguous())
        self.version += 1

    def trainable(self) -> Iterator[ParamShard]:
        return (shard for shard in self.shards if shard.param.requires_grad)

    def shards_of(self, spec: TensorSpec) -> list[ParamShard]:
        return self._by_spec.get(spec, [])

    def own_part(
        self, named: NamedTensor, of: Callable[[ParamShard], Tensor], owned_only: bool = True
    ) -> Tensor:
        """The whole tensor in fp32, with zeros wherever this rank is not the owner, or holds nothing."""
        whole = torch.zeros(named.shape, device=self.device)
        for shard in self.shards_of(named.spec):
            for view, index in shard.views(named, of(shard)) if shard.is_owner or not owned_only else ():
                named.as_rows(whole)[index].copy_(view)
        return whole

    def update_range(self, named: NamedTensor, whole: Tensor) -> None:
        """Set the elements that this rank updates. The optimizer's step passes them on to the model."""
        for shard in self.shards_of(named.spec):
            for view, index in shard.views(named, shard.precise):
                view.copy_(named.as_rows(whole)[index])

    def fill(self, source: WeightSource) -> None:
        """Set the weights and their master copies: a stale master would undo them at the first step."""

        def fill_shard(shard: ParamShard) -> None:
            initial, flat = vars(shard.param).pop("initial", None), shard.flat
            exact = torch.float32 if flat.dtype == torch.bfloat16 else flat.dtype
            in_place = flat.is_cpu and flat.dtype == exact
            values = flat.zero_() if in_place else torch.zeros(len(flat), dtype=exact)
            if initial is not None:
                values.copy_(initial.flatten())
            for tile in shard.tiles:
                source(shard.spec, tile, tile.view(values))
            if not in_place:
                flat.copy_(values)
                shard.precise.copy_(values[shard.start : shard.stop])

        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            list(pool.map(fill_shard, self.shards))
        self.version += 1

    def _named(self, name: str) -> NamedTensor:
        if name not in self.arch.named_tensors:
            raise UserError(f"the model has no tensor {name}.{did_you_mean(name, self.names)}")
        return self.arch.named_tensors[name]


def _shard(param: Any, number: int) -> ParamShard:
    spec, tp_rank = param.spec, mpu.get_tensor_model_parallel_rank()
    tiles = tiles_of(spec, tuple(param.shape), tp_rank, mpu.get_expert_model_parallel_rank())
    is_copy = getattr(param, "is_tied_copy", False) or (
        spec.split is None and not spec.experts and tp_rank > 0
    )
    dense_replicas = mpu.get_data_parallel_group(with_context_parallel=True)
    replicas = mpu.get_expert_data_parallel_group() if spec.experts else dense_replicas
    has_turn = number % replicas.size() == replicas.rank()  # the replicas share the work of saving
    return ParamShard(param, spec, tiles, 0, param.numel(), is_copy, is_owner=has_turn and not is_copy)
