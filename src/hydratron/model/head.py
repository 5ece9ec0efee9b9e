"""The output layer and its cross-entropy in one pass that holds only a chunk of the logits.

Each chunk's gradient is computed while its logits are at hand, so they are neither kept nor computed
twice. That fixes the loss's own gradient at 1, which holds because bf16 and fp32 need no loss scaling.
Unsupervised positions never reach the output layer.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from hydratron.model.inputs import MicroBatch
from hydratron.model.kernels.matmul import add_weight_grad, already_added, project
from hydratron.model.limits import CHUNK_LOGITS
from hydratron.model.modules.blocks import Blueprint


class OutputLoss(nn.Module):
    """Returns this vocabulary shard's part of the summed loss; the parts of all ranks add up to it."""

    def __init__(self, config: Any, blueprint: Blueprint, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight  # None where the embedding on this stage is used instead
        self.sequence_parallel, self.tp = config.sequence_parallel, config.tensor_model_parallel_size
        self.cross_entropy = blueprint.kernels.cross_entropy
        shard = blueprint.arch.padded_vocab(self.tp) // self.tp
        self.first_id = mpu.get_tensor_model_parallel_rank() * shard
        self.real_ids = max(0, min(shard, blueprint.arch.vocab - self.first_id))

    def forward(self, hidden: Tensor, weight: Tensor, batch: MicroBatch) -> Tensor:
        if self.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden)
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden)
        hidden = hidden.flatten(0, 1).index_select(0, batch.supervised)
        if torch.is_grad_enabled():
            return _Loss.apply(hidden, weight, batch.targets, self)
        return self.run(hidden, weight, batch.targets, None)

    def run(self, hidden: Tensor, weight: Any, targets: Tensor, grad_hidden: Tensor | None) -> Tensor:
        local = (targets - self.first_id)[:, None]
        owned = ((local >= 0) & (local < self.real_ids)).float()
        local = local.clamp(0, len(weight) - 1)
        total = hidden.new_zeros((), dtype=torch.float64)
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight) // 32) * 32
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = project(hidden[chunk], weight)
            logits[:, self.real_ids :] = -1e30  # finite, as a shard may hold nothing but padding
            log_total, training = self._log_total(logits), grad_hidden is not None
            loss, grad = self.cross_entropy(logits, local[chunk], owned[chunk], log_total, training)
            total += loss
            if grad_hidden is not None:
                grad_hidden[chunk] = project(grad, weight.T)
                add_weight_grad(weight.main_grad, grad, hidden[chunk])
        return total

    def _log_total(self, logits: Tensor) -> Tensor | None:
        if self.tp == 1:
            return None
        mine = logits.float().logsumexp(-1)
        parts = mine.new_empty(self.tp, len(mine))
        dist.all_gather(list(parts), mine, group=mpu.get_tensor_model_parallel_group())
        return parts.logsumexp(0)[:, None]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: OutputLoss) -> Tensor:
        grad_hidden = torch.empty_like(hidden)
        loss = head.run(hidden, weight, targets, grad_hidden)
        ctx.save_for_backward(grad_hidden)
        ctx.own_weight = head.weight
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # A weight shared with this stage's embedding is reported by the embedding, which finishes last.
        grad_weight = None if ctx.own_weight is None else already_added(ctx.own_weight)
        return ctx.saved_tensors[0], grad_weight, None, None
