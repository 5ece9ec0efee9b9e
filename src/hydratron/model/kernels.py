"""The elementwise parts of a layer, as plain functions that `torch.compile` can fuse."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, fields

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


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def softmax_gradient(
    logits: Tensor, targets: Tensor, owned: Tensor, total: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy and its gradient. `total` is the log-sum-exp, where this is a vocabulary shard."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32) if total is None else logits.float() - total
    loss = -(log_probs.gather(1, targets) * owned).sum()
    return loss, log_probs.exp_().scatter_add_(1, targets, -owned).to(logits.dtype)


@dataclass(frozen=True)
class Kernels:
    activate: Callable[..., Tensor] = activate
    rotate: Callable[..., Tensor] = rotate
    softmax_gradient: Callable[..., tuple[Tensor, Tensor]] = softmax_gradient


def choose_kernels(compile: bool | None, device: torch.device) -> Kernels:
    """By default compiled on a GPU, if a compiler works there."""
    plain = Kernels()
    if not (device.type == "cuda" if compile is None else compile):
        return plain
    compiled = Kernels(*(torch.compile(getattr(plain, field.name)) for field in fields(plain)))
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # whatever the toolchain raises
        reason = str(error).strip().splitlines()[0]
        if compile:
            raise UserError(f"trainer.compile=true, but torch.compile does not work here: {reason}") from None
        log.warning("torch.compile does not work here, so elementwise kernels are not fused: %s", reason)
        return plain
    return compiled
