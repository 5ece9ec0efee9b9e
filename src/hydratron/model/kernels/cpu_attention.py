"""Causal attention for the CPUs on which SDPA's matrix products are slow (see matmul.py).

Queries go a block at a time against the keys before them, so memory stays linear in the sequence. The
backward pass computes each block's probabilities again.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydratron.model.kernels.matmul import add_weight_grad, project, takes_onednn

BLOCK = 256
SHORTEST = 512  # below this, the calls cost more than the products save


def suits(q: Tensor) -> bool:
    return takes_onednn(q) and q.shape[2] >= SHORTEST and q.shape[2] % BLOCK == 0


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """On [rows, heads, positions, head size]."""
    grouped = (q * scale).unflatten(1, (k.shape[1], -1))
    return _Blocked.apply(grouped, k.contiguous(), v.contiguous()).flatten(1, 2)


def _blocks(q: Tensor, k: Tensor) -> Iterator[tuple[Any, Any, Tensor, Tensor]]:
    """Where a block's queries and keys are, the queries of its whole group, and their probabilities."""
    future = torch.full((BLOCK, BLOCK), -torch.inf).triu(1).repeat(q.shape[2], 1)
    for row, head, start in itertools.product(range(len(k)), range(k.shape[1]), range(0, k.shape[2], BLOCK)):
        at, seen = (row, head, slice(None), slice(start, start + BLOCK)), (row, head, slice(start + BLOCK))
        queries = q[at].flatten(0, 1).contiguous()
        scores = project(queries, k[seen])
        scores[:, start:] += future
        yield at, seen, queries, torch.softmax(scores, -1, out=scores)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        for at, seen, _, probs in _blocks(q, k):
            out[at] = project(probs, v[seen].T).unflatten(0, (-1, BLOCK))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v = ctx.saved_tensors
        # Transposed, which is how add_weight_grad's products come out.
        grad_q, (grad_k, grad_v) = torch.empty_like(q), k.new_zeros(2, *k.mT.shape).mT
        for at, seen, queries, probs in _blocks(q, k):
            grad_out = grad[at].flatten(0, 1).contiguous()
            add_weight_grad(grad_v[seen], probs, grad_out)
            grad_scores = torch._softmax_backward_data(project(grad_out, v[seen]), probs, -1, probs.dtype)
            add_weight_grad(grad_k[seen], grad_scores, queries)
            grad_q[at] = project(grad_scores, k[seen].T).unflatten(0, (-1, BLOCK))
        return grad_q, grad_k, grad_v
