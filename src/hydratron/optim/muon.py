"""Muon: momentum, then the nearest orthogonal matrix, for the hidden matrices.

Each logical matrix is orthogonalised whole: queries, keys, values, gate and up apart, and after their
shards have been gathered. So the update is the same on every layout. It is scaled to the size of a typical
AdamW update, so that one learning rate and one weight decay serve both.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from hydratron.config.optim import OptimConfig
from hydratron.engine import releases
from hydratron.model.kernels.matmul import project, takes_onednn
from hydratron.model.limits import MUON_BATCH_ELEMENTS
from hydratron.model.shards import ParamShard
from hydratron.model.tensors import TensorSpec
from hydratron.optim.rule import Claim, Update, UpdateRule

NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),) * 5
ADAMW_UPDATE_RMS = 0.2


class Muon(UpdateRule):
    """The gradient buffers serve as its scratch space."""

    moments = ("momentum",)

    def __init__(self, cfg: OptimConfig) -> None:
        self._momentum = cfg.momentum
        self._alike: dict[Any, list[ParamShard]] = defaultdict(list)

    def claims(self, spec: TensorSpec) -> bool:
        return spec.is_hidden_matrix

    def attach(self, claim: Claim) -> None:
        super().attach(claim)
        for shard in claim.shards:
            spec = shard.spec
            self._alike[
                spec.parts, spec.query_groups, spec.split, shard.param.shape, shard.param.dtype
            ].append(shard)

    def step(self, update: Update) -> None:
        apply, momentum = 1 - update.skip, self._momentum
        for _, grad, moments, _ in self.claim.segments:
            grad.div_(update.divisor).nan_to_num_(0.0, 0.0, 0.0)
            moments["momentum"].lerp_(grad, (1 - momentum) * apply)
            grad.lerp_(moments["momentum"], momentum)  # Nesterov
        self._gather_from_replicas()
        for shards in self._alike.values():
            for batch in _batches(shards):
                _orthogonalise_in_place(batch)
        for weights, grad, _, (lr, decay) in self.claim.segments:
            weights.addcmul_(grad.add_(weights, alpha=decay), apply, value=-lr * update.lr_factor)

    def _gather_from_replicas(self) -> None:
        for buffer in self.claim.sharded_buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                mine = bucket.grad_data.chunk(group.size())[group.rank()]
                releases.all_gather_single(bucket.grad_data, mine, group=group)


def _batches(shards: list[ParamShard]) -> Iterator[list[ParamShard]]:
    """Several layers at a time, for fewer kernels in bounded scratch memory."""
    size = max(1, MUON_BATCH_ELEMENTS // shards[0].param.numel())
    return (shards[start : start + size] for start in range(0, len(shards), size))


def _orthogonalise_in_place(shards: list[ParamShard]) -> None:
    spec, directions = shards[0].spec, [shard.param.main_grad for shard in shards]
    tp = 1 if spec.split is None else mpu.get_tensor_model_parallel_world_size()
    axis = 1 + (spec.split or 0)
    local = torch.stack(directions).to(shards[0].param.dtype)
    whole = local.view(-1, *local.shape[-2:])
    if tp > 1:
        pieces = [torch.empty_like(whole) for _ in range(tp)]
        dist.all_gather(pieces, whole, group=mpu.get_tensor_model_parallel_group())
        whole = torch.cat(pieces, axis)
    # The fused parts take turns: once for each query group, or else once for each rank's share.
    turns = spec.query_groups or (tp if spec.split == 0 else 1)
    for part in whole.unflatten(1, (turns, -1)).split([rows // turns for rows in spec.parts], dim=2):
        matrices = part.flatten(1, 2)
        update = orthogonalise(matrices) * (ADAMW_UPDATE_RMS * math.sqrt(max(matrices.shape[1:])))
        part.copy_(update.unflatten(1, (turns, -1)))
    mine = whole.chunk(tp, axis)[mpu.get_tensor_model_parallel_rank() % tp]
    torch._foreach_copy_(directions, list(mine.view(local.shape)))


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
