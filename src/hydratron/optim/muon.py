"""Muon: momentum, then the nearest orthogonal matrix, for the hidden matrices.

Each logical matrix is orthogonalised whole: queries, keys, values, gate and up apart, and after their
shards have been gathered. So the update is the same on every layout. It is scaled to the size of a typical
AdamW update, so that one learning rate and one weight decay serve both.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from hydratron.config.schema import OptimConfig
from hydratron.engine import releases
from hydratron.model.kernels.matmul import project, takes_onednn
from hydratron.model.limits import MUON_BATCH_ELEMENTS
from hydratron.model.tensors import TensorSpec
from hydratron.optim.slots import Slot

NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),) * 5
ADAMW_UPDATE_RMS = 0.2


class Muon:
    def __init__(self, cfg: OptimConfig, slots: Sequence[Slot], sharded_buffers: Sequence[Any]) -> None:
        self._cfg, self._sharded_buffers = cfg, sharded_buffers
        self._by_spec: dict[TensorSpec, list[Slot]] = defaultdict(list)
        for slot in slots:
            if slot.stop:
                slot.moments = {"momentum": torch.zeros_like(slot.main)}
                self._by_spec[slot.shard.spec].append(slot)

    def step(self, lr: float, divisor: Tensor, skip: Tensor, updates: Tensor) -> None:
        """The gradient buffers serve as scratch space, so this runs after AdamW has read its part."""
        apply, momentum = 1 - skip, self._cfg.momentum
        slots = [slot for group in self._by_spec.values() for slot in group]
        for slot in slots:
            slot.grad.div_(divisor).nan_to_num_(0.0, 0.0, 0.0)
            slot.moments["momentum"].lerp_(slot.grad, (1 - momentum) * apply)
            slot.grad.lerp_(slot.moments["momentum"], momentum)  # Nesterov
        self._gather_from_replicas()
        for spec, group in self._by_spec.items():
            for batch in _batches(group):
                _orthogonalise_in_place(
                    spec, [vars(slot.shard.param)["main_grad"] for slot in batch], batch[0]
                )
        for slot in slots:
            slot.main.addcmul_(slot.grad.add_(slot.main, alpha=self._cfg.weight_decay), apply, value=-lr)

    def _gather_from_replicas(self) -> None:
        for buffer in self._sharded_buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                mine = bucket.grad_data.chunk(group.size())[group.rank()]
                releases.all_gather_single(bucket.grad_data, mine, group=group)


def _batches(slots: list[Slot]) -> Iterator[list[Slot]]:
    """Several layers at a time, for fewer kernels in bounded scratch memory."""
    size = max(1, MUON_BATCH_ELEMENTS // slots[0].shard.param.numel())
    return (slots[start : start + size] for start in range(0, len(slots), size))


def _orthogonalise_in_place(spec: TensorSpec, directions: list[Tensor], slot: Slot) -> None:
    # Axes: matrix, query group, row of the fused parts, column.
    tp = 1 if spec.split is None else mpu.get_tensor_model_parallel_world_size()
    row_cuts = tp if spec.split == 0 else 1
    groups = spec.groups // row_cuts if spec.groups else 1
    local = torch.stack(directions).to(slot.shard.param.dtype)
    fused = local.view(-1, groups, local.shape[-2] // groups, local.shape[-1])
    for part in fused.split([rows // row_cuts // groups for rows in spec.parts], dim=2):
        whole = part.flatten(1, 2)
        if tp > 1:
            shards = [torch.empty_like(whole := whole.contiguous()) for _ in range(tp)]
            dist.all_gather(shards, whole, group=mpu.get_tensor_model_parallel_group())
            whole = torch.cat(shards, 1 + (spec.split or 0))
        update = orthogonalise(whole) * (ADAMW_UPDATE_RMS * math.sqrt(max(whole.shape[1:])))
        mine = update.chunk(tp, 1 + (spec.split or 0))[mpu.get_tensor_model_parallel_rank() % tp]
        part.copy_(mine.unflatten(1, (groups, -1)))
    torch._foreach_copy_(directions, list(local))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1 with a few Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    row_norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = (matrices / (row_norms.norm(dim=1, keepdim=True) + 1e-12)).to(matrices.dtype).contiguous()
    for a, b, c in NEWTON_SCHULZ:
        gram = _products(x, x)
        polynomial = _products(gram, gram).mul_(c).add_(gram, alpha=b)
        x = _products(polynomial, x.mT).add_(x, alpha=a)
    return x


def _products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`."""
    if takes_onednn(left) and left.shape[1] > 128:  # smaller ones are faster in one call
        return torch.stack([project(*pair) for pair in zip(left, right, strict=True)])
    return left @ right.mT
