"""The elementwise parts of a layer, as plain functions that `torch.compile` can fuse.

Where nothing is compiled, two of them have gradients written by hand, which save passes and memory.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydratron.errors import UserError

log = logging.getLogger(__name__)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activate(x: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * up


class _SwiGlu(torch.autograd.Function):
    """Keeps only its input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        (gate, up), grad_x = x.chunk(2, dim=-1), torch.empty_like(x)
        grad_gate, grad_up = grad_x.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        torch.ops.aten.silu_backward.grad_input(
            torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate
        )
        return grad_x


def _activate_eagerly(x: Tensor, activation: str, gated: bool) -> Tensor:
    return _SwiGlu.apply(x) if gated and activation == "silu" else activate(x, activation, gated)


class _CpuRmsNorm(torch.autograd.Function):
    """torch fuses this norm only on CUDA. Its gradient is a layer norm's at mean 0, less the centring."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, [True, True, False]
        )
        return grad_x.add_((grad @ weight).unsqueeze(-1) * scale / len(weight)), grad_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _CpuRmsNorm.apply(x, weight, eps) if x.is_cpu else F.rms_norm(x, weight.shape, weight, eps)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def cross_entropy(
    logits: Tensor, targets: Tensor, owned: Tensor, total: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Summed cross-entropy and its gradient. `total` is the log-sum-exp, where this is a vocabulary shard."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32) if total is None else logits.float() - total
    loss = -(log_probs.gather(1, targets) * owned).sum()
    return loss, log_probs.exp_().scatter_add_(1, targets, -owned).to(logits.dtype) if with_gradient else None


@dataclass(frozen=True)
class Kernels:
    activate: Callable[..., Tensor] = _activate_eagerly
    rotate: Callable[..., Tensor] = rotate
    cross_entropy: Callable[..., tuple[Tensor, Any]] = cross_entropy


def choose_kernels(compile: bool | None, device: torch.device) -> Kernels:
    """By default compiled on a GPU, if a compiler works there."""
    plain = Kernels()
    if not (device.type == "cuda" if compile is None else compile):
        return plain
    compiled = Kernels(torch.compile(activate), torch.compile(rotate), torch.compile(cross_entropy))
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # whatever the toolchain raises
        reason = str(error).strip().splitlines()[0]
        if compile:
            raise UserError(f"trainer.compile=true, but torch.compile does not work here: {reason}") from None
        log.warning("torch.compile does not work here, so elementwise kernels are not fused: %s", reason)
        return plain
    return compiled
