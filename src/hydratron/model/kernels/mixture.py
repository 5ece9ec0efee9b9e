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
    copies = x.unsqueeze(-2).expand(*chosen.shape, -1)
    outs = in_order(picks, copies.flatten(0, -2), lambda tokens: experts(tokens, counts))
    return (outs.unflatten(0, chosen.shape) * gates.to(x.dtype).unsqueeze(-1)).sum(-2)


def in_order(keys: Tensor, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to the rows of `x` sorted by their keys, and put the result's rows back."""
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
    """Indexing with a permutation, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, *ctx.saved_tensors), None, None
