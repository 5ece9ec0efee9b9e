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

from hydratron.model.kernels.matmul import grouped_linear
from hydratron.model.layers.experts import Experts
from hydratron.model.modules.context import BuildContext, LayerInputs, Terms
from hydratron.model.modules.terms import with_loss


class _LocalExperts(nn.Module):
    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        self.activation, self.activate = experts.activation, context.kernels.activate
        self.fc1, self.fc2 = (context.parameter(f"experts.experts.linear_fc{n}.weight") for n in (1, 2))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        inner = self.activate(grouped_linear(x, self.fc1, counts), self.activation, True)
        return grouped_linear(inner, self.fc2, counts)


class _Reorder(torch.autograd.Function):
    """Indexing with a permutation, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, *ctx.saved_tensors), None, None


class ExpertsModule(nn.Module):
    """Sorts the tokens by expert, sends them to the experts' ranks, and mixes the results."""

    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.coefficient, self.layers = (
            experts,
            context.balance_coefficient,
            len(context.arch.layers),
        )
        self.ep, self.row_cuts = context.layout.ep, context.layout.tp * context.layout.cp
        self.router = context.parameter("router.weight")
        self.experts = _LocalExperts(experts, context)

    def forward(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Terms]:
        probs = F.linear(x.float(), self.router.float()).softmax(-1)  # [positions, rows, experts]
        gates, chosen = probs.topk(self.spec.top_k, dim=-1)
        if self.spec.normalize_top_k:
            gates = gates / gates.sum(-1, keepdim=True)
        picks_per_row, terms = torch.zeros_like(probs).scatter_(-1, chosen, 1.0).sum(0), {}
        if self.training:
            balance = self._balance(probs, picks_per_row, inputs.row_weights)
            gates, terms = with_loss(gates, self.coefficient * balance), {"aux_loss": balance.detach()}

        order = chosen.flatten().argsort(stable=True)
        inverse = order.argsort()
        copies = x.unsqueeze(2).expand(-1, -1, self.spec.top_k, -1)
        counts = picks_per_row.long().sum(0)
        routed = _Reorder.apply(copies.flatten(0, 2), order, inverse)
        outs = self.experts(routed, counts) if self.ep == 1 else self._on_other_ranks(routed, counts)
        outs = _Reorder.apply(outs, inverse, order).view(copies.shape)
        return (outs * gates.to(x.dtype).unsqueeze(-1)).sum(2), terms

    def _balance(self, probs: Tensor, picks: Tensor, row_weights: Tensor) -> Tensor:
        """This rank's share of the Switch loss, on transformers' scale, summed over supervised tokens."""
        if self.row_cuts > 1:
            dist.all_reduce(picks := picks.clone(), group=mpu.get_tensor_and_context_parallel_group())
        length = probs.shape[0] * self.row_cuts
        per_row = (picks * probs.sum(0)).sum(-1) * (self.spec.count / length**2)
        return (per_row * row_weights).sum() / self.layers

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
