"""Choose each token's experts, and keep their load even.

The balancing loss is taken within each row. A row is never split between micro-batches or data-parallel
ranks, so unlike a loss over the micro-batch this one does not depend on how the batch was cut.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from hydratron.model.kernels.matmul import already_added
from hydratron.model.layers.experts import Experts, SigmoidRouting
from hydratron.model.modules.context import BuildContext, LayerInputs, Terms
from hydratron.model.modules.terms import with_loss


class Router(nn.Module):
    """Gives the gates and the chosen experts, each [positions, rows, top k], and the terms to log."""

    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.coefficient = experts, context.balance_coefficient
        self.layers = sum(isinstance(layer.mlp, Experts) for layer in context.arch.layers)
        self.weight = context.parameter("router.weight")
        self.bias = context.parameter("router.bias") if experts.bias else None
        self.steering = context.parameter("router.e_score_correction_bias") if experts.sigmoid else None

    def forward(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor, Terms]:
        spec, bias = self.spec, None if self.bias is None else self.bias.float()
        logits = F.linear(x.float(), self.weight.float(), bias)  # [positions, rows, experts]
        if spec.sigmoid and self.steering is not None:
            scores = logits.sigmoid()
            chosen = _from_best_groups((scores + self.steering).detach(), spec.sigmoid, spec.top_k)
            gates, probs = scores.gather(-1, chosen), scores / scores.sum(-1, keepdim=True)
        else:
            gates, chosen = (probs := logits.softmax(-1)).topk(spec.top_k, dim=-1)
        if spec.normalize_top_k:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        gates = gates * spec.sigmoid.scale if spec.sigmoid else gates
        if not self.training:
            return gates, chosen, {}
        picks = picks_per_row(probs, chosen)
        if self.steering is not None and self.steering.requires_grad:
            gates = _WithLoad.apply(gates, self.steering, picks.sum(0))
        balance = balance_loss(probs, picks, inputs.row_weights) / self.layers
        return with_loss(gates, self.coefficient * balance), chosen, {"aux_loss": balance.detach()}


def picks_per_row(probs: Tensor, chosen: Tensor) -> Tensor:
    return torch.zeros_like(probs).scatter_(-1, chosen, 1.0).sum(0)


def balance_loss(probs: Tensor, picks: Tensor, row_weights: Tensor) -> Tensor:
    """This rank's share of the Switch loss, on transformers' scale, summed over supervised tokens."""
    if (cuts := (group := mpu.get_tensor_and_context_parallel_group()).size()) > 1:
        dist.all_reduce(picks := picks.clone(), group=group)
    per_row = (picks * probs.sum(0)).sum(-1) * (probs.shape[-1] / (len(probs) * cuts) ** 2)
    return (per_row * row_weights).sum()


def _from_best_groups(scores: Tensor, routing: SigmoidRouting, top_k: int) -> Tensor:
    if routing.top_groups < routing.groups:
        groups = scores.unflatten(-1, (routing.groups, -1))
        merits = groups.topk(2).values.sum(-1)
        is_out = torch.ones_like(merits, dtype=torch.bool).scatter_(
            -1, merits.topk(routing.top_groups).indices, False
        )
        scores = groups.masked_fill(is_out[..., None], -torch.inf).flatten(-2)
    return scores.topk(top_k).indices


class _WithLoad(torch.autograd.Function):
    """Going backward, notes each expert's excess load. It is a whole number, so sums agree on any layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        ctx.bias, ctx.counts = bias, counts
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        ctx.bias.main_grad += ctx.counts * len(ctx.counts) - ctx.counts.sum()
        return grad, already_added(ctx.bias), None
