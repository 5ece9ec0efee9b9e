"""A mixture of experts that drops no token and gives the same gradients on every layout.

Load is balanced within each row. A row is never split between micro-batches or data-parallel ranks,
so unlike a loss over the micro-batch this one does not depend on how the batch was cut.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from hydratron.model.inputs import MicroBatch
from hydratron.model.kernels.matmul import grouped_linear
from hydratron.model.modules.blocks import Blueprint


class _Router(nn.Module):
    def __init__(self, config: Any, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float()).softmax(-1)


class _ExpertLinear(nn.Module):
    def __init__(self, config: Any, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs, dtype=config.params_dtype))
        vars(self.weight)["allreduce"] = False  # Megatron then reduces it among this expert's copies

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, counts)


class _Experts(nn.Module):
    def __init__(self, config: Any, blueprint: Blueprint) -> None:
        super().__init__()
        self.arch, self.activate = blueprint.arch, blueprint.kernels.activate
        local = self.arch.experts // config.expert_model_parallel_size
        self.linear_fc1 = _ExpertLinear(
            config, local, self.arch.hidden, self.arch.ffn * (1 + self.arch.gated)
        )
        self.linear_fc2 = _ExpertLinear(config, local, self.arch.ffn, self.arch.hidden)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        inner = self.activate(self.linear_fc1(x, counts), self.arch.activation, self.arch.gated)
        return self.linear_fc2(inner, counts)


class _AddLoss(torch.autograd.Function):
    """Pass `x` on, and back-propagate `loss` along with it, on whichever pipeline stage this is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad.new_ones((), dtype=torch.float32)


class _Reorder(torch.autograd.Function):
    """Indexing with a permutation, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, *ctx.saved_tensors), None, None


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Any, blueprint: Blueprint, layer_number: int) -> None:
        super().__init__()
        self.arch, self.coefficient = blueprint.arch, blueprint.balance_coefficient
        self.layer_number = layer_number
        self.ep = config.expert_model_parallel_size
        self.row_cuts = config.tensor_model_parallel_size * config.context_parallel_size
        self.router = _Router(config, self.arch.experts)
        self.experts = _Experts(config, blueprint)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        probs = self.router(x)
        gates, chosen = probs.topk(self.arch.top_k, dim=-1)
        if self.arch.normalize_top_k:
            gates = gates / gates.sum(-1, keepdim=True)
        picks_per_row = torch.zeros_like(probs).scatter_(-1, chosen, 1.0).sum(0)
        if self.training:
            balance = self._balance(probs, picks_per_row, batch.row_weights)
            batch.balance[self.layer_number] = balance.detach()
            gates = _AddLoss.apply(gates, self.coefficient * balance)

        order = chosen.flatten().argsort(stable=True)
        inverse = order.argsort()
        copies = x.unsqueeze(2).expand(-1, -1, self.arch.top_k, -1)
        counts = picks_per_row.long().sum(0)
        routed = _Reorder.apply(copies.flatten(0, 2), order, inverse)
        outs = self.experts(routed, counts) if self.ep == 1 else self._on_other_ranks(routed, counts)
        outs = _Reorder.apply(outs, inverse, order).view(copies.shape)
        return (outs * gates.to(x.dtype).unsqueeze(-1)).sum(2)

    def _balance(self, probs: Tensor, picks: Tensor, row_weights: Tensor) -> Tensor:
        """This rank's share of the Switch loss, on transformers' scale, summed over supervised tokens."""
        if self.row_cuts > 1:
            dist.all_reduce(picks := picks.clone(), group=mpu.get_tensor_and_context_parallel_group())
        length = probs.shape[0] * self.row_cuts
        per_row = (picks * probs.sum(0)).sum(-1) * (self.arch.experts / length**2)
        return (per_row * row_weights).sum() / self.arch.layers

    def _on_other_ranks(self, routed: Tensor, counts: Tensor) -> Tensor:
        group = mpu.get_expert_model_parallel_group()
        arriving = all_to_all(group, counts).view(self.ep, -1)
        # The one wait for the device in a step: collectives take their sizes from the host.
        sent, received = torch.stack([counts.view(self.ep, -1).sum(1), arriving.sum(1)]).tolist()
        slots = torch.repeat_interleave(arriving.flatten(), output_size=sum(received))
        order = (slots % arriving.shape[1]).argsort(stable=True)
        inverse = order.argsort()
        tokens = _Reorder.apply(all_to_all(group, routed, received, sent), order, inverse)
        outs = _Reorder.apply(self.experts(tokens, arriving.sum(0)), inverse, order)
        return all_to_all(group, outs, sent, received)
