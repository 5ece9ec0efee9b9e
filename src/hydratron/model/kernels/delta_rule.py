"""The gated delta rule and its short convolution. Both start afresh with each document of a row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hydratron.model.limits import DELTA_CHUNK


def causal_conv(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    """`x` is [positions, rows, channels], and `weight` has a filter for each channel."""
    taps, out = weight.T.contiguous(), x * weight[:, -1]
    for back in range(1, min(len(taps), len(x))):
        earlier = x[:-back] if positions is None else x[:-back] * (positions[back:, :, None] >= back)
        out = out + F.pad(earlier * taps[-1 - back], (0, 0, 0, 0, back, 0))
    return out


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, positions: Tensor
) -> Tensor:
    """For each head: S = decay * S; S += beta * k (v - k S); out = q S. A chunk is solved at once.

    `q` and `k` are [positions, rows, key heads, 1, size], and `v` has a key head's value heads in place of
    the 1. `log_decay` and `beta` are like `v` with a size of 1. `positions` is [positions, rows or 1].
    """
    length, dtype = len(q), v.dtype

    def chunked(x: Tensor) -> Tensor:
        """To [chunks, rows, key heads, value heads, positions, size]."""
        padded = F.pad(x, (0, 0) * 4 + (0, -length % DELTA_CHUNK)) if length % DELTA_CHUNK else x
        return padded.unflatten(0, (-1, DELTA_CHUNK)).movedim(1, 4).contiguous()

    q, k, v, log_decay, beta, starts = map(
        chunked, (q, k, v, log_decay, beta, positions[..., None, None, None] == 0)
    )
    total, document = log_decay.cumsum(4), starts.cumsum(4)
    is_seen = (document == document.mT).tril()
    decay = (total - total.mT).masked_fill(~is_seen, -torch.inf).exp()  # from one position to another
    from_state, to_end = total.exp() * (document == 0), decay[..., -1, :, None]

    # Each position's correction depends on the earlier ones of its chunk, which is a triangular system.
    identity = torch.eye(DELTA_CHUNK, device=q.device)
    solved = torch.linalg.solve_triangular(
        (k @ k.mT) * beta * decay, identity, upper=False, unitriangular=True
    )
    solved = solved * beta.mT
    corrections, reads = solved.to(dtype) @ v, (solved * from_state.mT).to(dtype) @ k
    writes = (k * to_end.to(dtype)).mT

    state = v.new_zeros(*v.shape[1:4], k.shape[-1], v.shape[-1], dtype=torch.float32)
    states, written = [], []
    for correction, read, write, kept in zip(
        corrections, reads, writes, from_state[..., -1:, :], strict=True
    ):
        states.append(state.to(dtype))
        written.append(correction - read @ states[-1])
        state = torch.addcmul(write @ written[-1], state, kept)
    out = ((q @ k.mT) * decay).to(dtype) @ torch.stack(written) + (q * from_state.to(dtype)) @ torch.stack(
        states
    )
    return out.movedim(4, 1).flatten(0, 1)[:length]
