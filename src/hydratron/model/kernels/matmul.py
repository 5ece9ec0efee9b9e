"""Matrix products: the fastest library for the device, and weight gradients added in place."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch sends fp32 products to MKL, which leaves an AMD core's AVX-512 idle. Without that, MKL is the faster.
_CPU = torch.cpu.get_capabilities()
_ONEDNN = bool(
    torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f")
)
_ROWS = 32


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices, outside autograd."""
    if not takes_onednn(x):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(_padded(x), weight, bias, "none", [], "")[: len(x)]


def add_weight_grad(total: Tensor, grad_output: Tensor, x: Tensor) -> None:
    if x.is_cuda and total.dtype != x.dtype:
        torch.addmm(total, grad_output.T, x, out_dtype=total.dtype, out=total)
        return
    if not takes_onednn(x):
        total.addmm_(grad_output.T, x) if total.dtype == x.dtype else total.add_(grad_output.T @ x)
        return
    # oneDNN needs its left operand copied into the transposed order, so give it the narrower one.
    left, right = _padded(grad_output).T, _padded(x).T
    total.add_(project(left, right) if len(left) <= len(right) else project(right, left).T)


def takes_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def _padded(x: Tensor) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, and an expert's number of rows keeps changing."""
    return F.pad(x, (0, 0, 0, -len(x) % _ROWS)) if len(x) % _ROWS and x.is_cpu else x


def already_added(weight: Any) -> Tensor:
    """The gradient to give autograd for a weight whose real one went straight into `main_grad`."""
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # never read, but its arrival tells Megatron that the weight is done


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_only_use: bool) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.is_only_use = weight, is_only_use
        return project(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        if for_weight:
            add_weight_grad(ctx.weight.main_grad, grad, *ctx.saved_tensors)
        return (
            project(grad, ctx.weight.T) if for_x else None,
            already_added(ctx.weight) if for_weight and ctx.is_only_use else None,
            grad.sum(0) if for_bias else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, is_only_use: bool = True) -> Tensor:
    """Where the weight has other uses, one of those must give autograd its gradient."""
    return _Linear.apply(x.flatten(0, -2), weight, bias, is_only_use).unflatten(0, x.shape[:-1])


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int], transposed: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.counts, ctx.transposed = weight, counts, transposed
        return _each(_overlapping(x, counts), weight.mT if transposed else weight, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, grads = ctx.weight, [_padded(group) for group in grad.split(ctx.counts)]
        grad_x = _each(grads, weight if ctx.transposed else weight.mT, ctx.counts)
        if not weight.requires_grad:
            return grad_x, None, None, None
        inputs = _overlapping(ctx.saved_tensors[0], ctx.counts)
        for total, *factors in zip(weight.main_grad, grads, inputs, strict=True):
            add_weight_grad(total, *(factors[::-1] if ctx.transposed else factors))
        return grad_x, already_added(weight), None, None


def _overlapping(x: Tensor, counts: list[int]) -> list[Tensor]:
    """Each group as long as `_padded` makes it, but filled with the next one's rows to save a copy."""
    ends = accumulate(counts)
    spare = [-count % _ROWS * x.is_cpu for count in counts]
    return [_padded(x[end - n : end + more]) for end, n, more in zip(ends, counts, spare, strict=True)]


def _each(groups: Sequence[Tensor], weights: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([project(x, weight)[:n] for x, weight, n in zip(groups, weights, counts, strict=True)])


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor, transposed: bool = False) -> Tensor:
    """The first `counts[0]` rows of `x` through `weight[0]`, the next `counts[1]` through `weight[1]`, ..."""
    aligned = not any(size % 8 for size in weight.shape[1:])
    if not (x.is_cuda and x.dtype == torch.bfloat16 and aligned and len(x)):
        return _GroupedLinear.apply(x, weight, counts.tolist(), transposed)
    matrices = weight.view_as(weight) if transposed else weight.mT
    if torch.is_grad_enabled() and weight.requires_grad:
        # On some GPUs the kernel leaves an empty group's gradient unwritten (pytorch/pytorch#172439).
        matrices.register_hook(lambda grad: grad.masked_fill((counts == 0)[:, None, None], 0))
    return F.grouped_mm(x, matrices, offs=counts.cumsum(0, dtype=torch.int32))  # counts stay on the GPU
