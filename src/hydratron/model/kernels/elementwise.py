"""The elementwise parts of a layer, as plain functions that `torch.compile` can fuse.

Where nothing is compiled, some have variants written by hand, which save passes and memory.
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
from hydratron.model.layers.experts import ClampedSwiGlu

log = logging.getLogger(__name__)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activate(x: Tensor, activation: str | ClampedSwiGlu, gated: bool) -> Tensor:
    if not isinstance(activation, str):
        (gate, up), (alpha, limit) = x.unflatten(-1, (-1, 2)).unbind(-1), activation
        return F.silu(gate.clamp(max=limit) * alpha) * (up.clamp(-limit, limit) + 1) / alpha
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


def _activate_eagerly(x: Tensor, activation: str | ClampedSwiGlu, gated: bool) -> Tensor:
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
        return (
            grad_x.add_((grad @ weight.to(grad.dtype)).unsqueeze(-1) * scale / len(weight)),
            grad_weight,
            None,
        )


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    if zero_centered:  # in fp32, as bf16 would round away a small weight beside the 1
        weight = 1 + weight.float()
    if x.is_cpu:
        return _CpuRmsNorm.apply(x, weight, eps)
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """The first channels, as many as the tables have."""
    if (size := cos.shape[-1]) < x.shape[-1]:
        rotated, rest = x.split([size, x.shape[-1] - size], -1)
        return torch.cat([rotate(rotated, cos, signed_sin), rest], -1)
    return torch.addcmul(x * cos, x.roll(size // 2, -1), signed_sin)


def softmax_scores(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probabilities and the log-sum-exp, each [tokens, 1], and what the gradient needs."""
    log_z = logits.float().logsumexp(-1, keepdim=True)
    return logits.gather(1, targets) - log_z, log_z, logits


def softmax_gradient(logits: Tensor, log_z: Tensor, targets: Tensor, pull: Tensor) -> Tensor:
    """The probabilities, with `pull` added at the targets."""
    return (logits.float() - log_z).exp().scatter_add(1, targets, pull).to(logits.dtype)


def _softmax_scores_eagerly(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One fused pass in place, whose result the gradient then overwrites."""
    first, logits = logits[:, :1].clone(), logits.float()
    log_probs = torch.log_softmax(logits, -1, out=logits)
    return log_probs.gather(1, targets), first - log_probs[:, :1], log_probs


def _softmax_gradient_eagerly(log_probs: Tensor, log_z: Tensor, targets: Tensor, pull: Tensor) -> Tensor:
    return log_probs.exp_().scatter_add_(1, targets, pull)


@dataclass(frozen=True)
class Kernels:
    """The functions above, eager or compiled."""

    activate: Callable[..., Tensor] = _activate_eagerly
    rotate: Callable[..., Tensor] = rotate
    softmax_scores: Callable[..., tuple[Tensor, Tensor, Tensor]] = _softmax_scores_eagerly
    softmax_gradient: Callable[..., Tensor] = _softmax_gradient_eagerly


def choose_kernels(compile: bool | None, device: torch.device) -> Kernels:
    """By default compiled on a GPU, if a compiler works there."""
    plain = Kernels()
    if not (device.type == "cuda" if compile is None else compile):
        return plain
    compiled = Kernels(*map(torch.compile, (activate, rotate, softmax_scores, softmax_gradient)))  # type: ignore[arg-type]
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # whatever the toolchain raises
        reason = str(error).strip().splitlines()[0]
        if compile:
            raise UserError(f"trainer.compile=true, but torch.compile does not work here: {reason}") from None
        log.warning("torch.compile does not work here, so elementwise kernels are not fused: %s", reason)
        return plain
    return compiled
