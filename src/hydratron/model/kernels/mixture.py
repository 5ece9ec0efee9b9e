"""Send tokens through the experts that were chosen for them, and mix the results. No token is dropped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hydratron.model.kernels.matmul import grouped_linear

# From tokens that are sorted by expert, and the number that each expert has, to the experts' outputs.
SortedExperts = Callable[[Tensor, Tensor], Tensor]


def mix(x: Tensor, gates: Tensor, chosen: Tensor, count: int, experts: SortedExperts) -> Tensor:
    """`x` is [..., hidden]. `gates` and `chosen` are [..., top k]."""
    picks = chosen.flatten()
    counts = picks.new_zeros(count).scatter_add_(0, picks, torch.ones_like(picks))
    outs = in_order(picks, x.flatten(0, -2), lambda tokens: experts(tokens, counts))
    return (outs.unflatten(0, chosen.shape) * gates.to(x.dtype).unsqueeze(-1)).sum(-2)


def in_order(keys: Tensor, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to the rows of `x` sorted by their keys, and put the result's rows back.

    With several keys for each row, a row is repeated for each.
    """
    order = keys.argsort(stable=True)
    inverse = order.argsort()
    return _Reorder.apply(function(_Reorder.apply(x, order, inverse)), inverse, order)


def expert_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor, transposed: bool = False
) -> Tensor:
    out = grouped_linear(x, weight, counts, transposed)
    if bias is None:
        return out
    # A product with one-hot rows, as the gradient of indexing would add up in bf16, and in any order.
    identity = torch.eye(len(counts), dtype=x.dtype, device=x.device)
    return out.addmm(identity.repeat_interleave(counts, dim=0, output_size=len(x)), bias)


class _Reorder(torch.autograd.Function):
    """Repeats each row equally often and permutes them all. Its gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.repeats = max(1, len(order)) // max(1, len(x))
        return x.index_select(0, order if ctx.repeats == 1 else order // ctx.repeats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.repeats == 1 else grad.unflatten(0, (-1, ctx.repeats)).sum(1), None, None
