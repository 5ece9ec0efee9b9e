"""Losses that arise inside a layer."""

from typing import Any

import torch
from torch import Tensor


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad.new_ones((), dtype=torch.float32)


def with_loss(x: Tensor, loss: Tensor) -> Tensor:
    """Pass `x` on, and add `loss` to what the step minimises, on whichever pipeline stage this is."""
    return _WithLoss.apply(x, loss)
