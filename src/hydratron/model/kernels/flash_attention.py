"""FlashAttention as torch ships it: one call for all documents, with a window and sinks at no cost.

torch's `varlen_attn` wraps the same kernels, but sinks need their log-sum-exp in the backward pass.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """On [positions, rows, heads, head size]."""
    if not q.is_cuda or q.dtype != torch.bfloat16 or q.shape[-1] % 8:
        return False
    q, k, v = (part.permute(1, 2, 0, 3) for part in (q, k, v))
    cuda: Any = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    lengths: list[int],
    scale: float,
    window: int | None,
) -> Tensor:
    """On [tokens, heads, head size], document after document."""
    bounds, longest = _bounds(tuple(lengths), q.device), max(lengths)
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    return _Flash.apply(q, k, v, sinks, (bounds, bounds, longest, longest, 0.0, True), options)


@lru_cache(maxsize=1)  # every layer asks for the same
def _bounds(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).pin_memory().to(device, non_blocking=True)
    )


class _Flash(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, which is all that the backward kernel has to know."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, form: Any, options: Any
    ) -> Tensor:
        out, log_z, *rng, _ = torch.ops.aten._flash_attention_forward(q, k, v, *form, False, **options)
        if sinks is not None:
            with_sinks = torch.logaddexp(log_z, sinks.float()[:, None])  # [heads, tokens]
            out, log_z = out.mul_((log_z - with_sinks).exp().T[..., None]), with_sinks
        ctx.save_for_backward(sinks, q, k, v, out, log_z)
        ctx.arguments, ctx.options = (*form, *rng), options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        sinks, *saved = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), *saved, *ctx.arguments, **ctx.options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            out, log_z = saved[3:]
            shares = (sinks.float()[:, None] - log_z).exp()
            grad_sinks = -(shares * (grad * out).sum(-1, dtype=torch.float32).T).sum(1)
        return *grads, grad_sinks, None, None
