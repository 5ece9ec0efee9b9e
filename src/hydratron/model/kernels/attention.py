"""Attention through SDPA, in memory linear in the sequence: causal, windowed or within documents."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from hydratron.model.kernels import cpu_attention, flash_attention
from hydratron.model.limits import WINDOW_QUERIES

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HEAD_ALIGNMENT = 8  # of the fused CUDA kernels


class Scoring(NamedTuple):
    """How a query weighs the keys before it."""

    window: int | None = None
    scale: float | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # a score for each head


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, lengths: list[int] | None) -> Tensor:
    """On [positions, rows, heads, head size]. `lengths` are those of the documents, row after row."""
    scale, size, sink = scoring.scale or q.shape[-1] ** -0.5, v.shape[-1], None
    scoring = scoring._replace(scale=scale)
    is_plain = lengths is None and scoring.sinks is None and (scoring.window or len(q)) >= len(q)
    if not (is_plain or scoring.cap) and flash_attention.suits(q, k, wide := _widened(v, q.shape[-1])):
        length, rows = q.shape[:2]
        q, k, v = (part.transpose(0, 1).flatten(0, 1) for part in (q, k, wide))
        out = flash_attention.attend(
            q, k, v, scoring.sinks, lengths or [length] * rows, scale, scoring.window
        )
        return out.unflatten(0, (rows, length)).transpose(0, 1)[..., :size]
    if scoring.sinks is not None:  # the sink becomes a key that reads its score from one more channel
        sink = F.pad(q.new_ones(1), (q.shape[-1], 0))
        q = torch.cat([q, (scoring.sinks / scale).to(q.dtype)[:, None].expand(*q.shape[:-1], 1)], -1)
    if not q.shape[-1] == k.shape[-1] == size:  # the fused kernels need one head size
        common = -(-max(q.shape[-1], size) // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
        q, k, v = (_widened(part, common) for part in (q, k, v))
        sink = None if sink is None else _widened(sink, common)
    if lengths is None:
        out = _causal(scoring, sink, *(part.permute(1, 2, 0, 3) for part in (q, k, v))).permute(2, 0, 1, 3)
    else:
        joined = (part.transpose(0, 1).flatten(0, 1).transpose(0, 1)[None] for part in (q, k, v))
        documents = zip(*(part.split(lengths, 2) for part in joined), strict=True)
        with sdpa_kernel(_WITHOUT_CUDNN):  # which would build a plan for each new length
            outs = [_causal(scoring, sink, *document)[0].transpose(0, 1) for document in documents]
        out = torch.cat(outs).unflatten(0, (q.shape[1], q.shape[0])).transpose(0, 1)
    return out if out.shape[-1] == size else out[..., :size]


def _widened(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] >= size else F.pad(x, (0, size - x.shape[-1]))


def _causal(scoring: Scoring, sink: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On [rows, heads, positions, head size]. `sink` is a key that every query sees, and whose value is 0."""
    length, window = q.shape[2], min(scoring.window or q.shape[2], q.shape[2])
    in_blocks = window < length or bool(scoring.cap)
    if scoring.cap or (q.is_cuda and (in_blocks or q.dtype == torch.float32)):
        # The CUDA kernel for these cases lacks grouped queries, and SDPA would build the whole score matrix.
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    options: dict[str, Any] = {"scale": scoring.scale, "enable_gqa": k.shape[1] != q.shape[1]}
    if not in_blocks and sink is not None:
        q, (k, v) = F.pad(q, (0, 0, 1, 0)), _after_sink(sink, k, v)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)[:, :, 1:]
    if not in_blocks and cpu_attention.suits(q):
        return cpu_attention.causal_attention(q, k, v, options["scale"])
    if not in_blocks:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    outs, positions = [], torch.arange(length, device=q.device)
    for start, queries in zip(range(0, length, WINDOW_QUERIES), q.split(WINDOW_QUERIES, 2), strict=True):
        seen = slice(max(0, start - window + 1), start + WINDOW_QUERIES)
        behind = positions[start : start + WINDOW_QUERIES, None] - positions[seen]
        mask, keys, values = (behind >= 0) & (behind < window), k[:, :, seen], v[:, :, seen]
        if sink is not None:
            mask, (keys, values) = F.pad(mask, (1, 0), value=True), _after_sink(sink, keys, values)
        if scoring.cap:
            block = queries, keys, values, mask, scoring.scale, scoring.cap
            outs.append(checkpoint(_capped, *block, use_reentrant=False, preserve_rng_state=False))
        else:
            outs.append(F.scaled_dot_product_attention(queries, keys, values, mask, **options))
    return torch.cat(outs, 2)


def _after_sink(sink: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([sink.expand(*k.shape[:2], 1, -1), k], 2), F.pad(v, (0, 0, 1, 0))


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """No fused kernel caps the scores, so they are written out for a block at a time."""
    scores = (q @ k.mT * (scale / cap)).tanh() * cap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
