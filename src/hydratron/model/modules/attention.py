"""Self-attention through SDPA, in memory linear in the sequence: causal, windowed or within documents."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydratron.model.kernels import cpu_attention
from hydratron.model.layers.attention import Attention
from hydratron.model.limits import WINDOW_QUERIES
from hydratron.model.modules.blocks import NormModule
from hydratron.model.modules.context import BuildContext, LayerInputs

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionModule(nn.Module):
    """Tensors are [positions, rows, heads, head size] between the two linear layers."""

    def __init__(self, attention: Attention, context: BuildContext) -> None:
        super().__init__()
        self.window, self.head_dim, self.rotate = attention.window, attention.head_dim, context.kernels.rotate
        self.queries_per_group, self.cp = attention.heads // attention.kv_heads, context.layout.cp
        norm = attention.qk_norm
        self.linear_qkv = context.linear("linear_qkv")
        # By these names Megatron knows to sum their gradients over the heads of all ranks.
        self.q_layernorm = NormModule(norm, context, "q_layernorm.") if norm else nn.Identity()
        self.k_layernorm = NormModule(norm, context, "k_layernorm.") if norm else nn.Identity()
        self.linear_proj = context.linear("linear_proj")

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        groups = self.linear_qkv(x).unflatten(-1, (-1, self.queries_per_group + 2, self.head_dim))
        q, k, v = (part.flatten(2, 3) for part in groups.split([self.queries_per_group, 1, 1], dim=3))
        q, k = self.q_layernorm(q), self.k_layernorm(k)
        if self.cp > 1:
            if k.shape[2] % self.cp:
                k, v = (part.repeat_interleave(self.queries_per_group, dim=2) for part in (k, v))
            q, k, v = (_heads_for_positions(part, self.cp) for part in (q, k, v))
        if inputs.rotation:
            q, k = self.rotate(q, *inputs.rotation), self.rotate(k, *inputs.rotation)
        out = attend(q, k, v, self.window, inputs.document_lengths)
        if self.cp > 1:
            out = _positions_for_heads(out, self.cp)
        return self.linear_proj(out.flatten(2))


def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, lengths: list[int] | None) -> Tensor:
    if lengths is None:
        return _causal(window, *(part.permute(1, 2, 0, 3) for part in (q, k, v))).permute(2, 0, 1, 3)
    documents = (
        part.transpose(0, 1).flatten(0, 1).transpose(0, 1)[None].split(lengths, 2) for part in (q, k, v)
    )
    with sdpa_kernel(_WITHOUT_CUDNN):  # which would build a plan for each new length
        outs = [_causal(window, *document)[0].transpose(0, 1) for document in zip(*documents, strict=True)]
    return torch.cat(outs).unflatten(0, (q.shape[1], q.shape[0])).transpose(0, 1)


def _causal(window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On [rows, heads, positions, head size]."""
    length = q.shape[2]
    windowed = window is not None and window < length
    if q.is_cuda and (windowed or q.dtype == torch.float32):
        # The CUDA kernel for these cases lacks grouped queries, and SDPA would build the whole score matrix.
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    grouped = k.shape[1] != q.shape[1]
    if not windowed and cpu_attention.suits(q):
        return cpu_attention.causal_attention(q, k, v)
    if window is None or not windowed:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    outs, positions = [], torch.arange(length, device=q.device)
    for start, queries in zip(range(0, length, WINDOW_QUERIES), q.split(WINDOW_QUERIES, 2), strict=True):
        keys = slice(max(0, start - window + 1), start + WINDOW_QUERIES)
        behind = positions[start : start + WINDOW_QUERIES, None] - positions[keys]
        mask = (behind >= 0) & (behind < window)
        outs.append(
            F.scaled_dot_product_attention(queries, k[:, :, keys], v[:, :, keys], mask, enable_gqa=grouped)
        )
    return torch.cat(outs, 2)


def _heads_for_positions(x: Tensor, cp: int) -> Tensor:
    """Ulysses: from all heads of some positions to some heads of all positions."""
    by_receiver = x.unflatten(2, (cp, -1)).movedim(2, 0).contiguous()
    return all_to_all(mpu.get_context_parallel_group(), by_receiver).flatten(0, 1)


def _positions_for_heads(x: Tensor, cp: int) -> Tensor:
    by_sender = all_to_all(mpu.get_context_parallel_group(), x.unflatten(0, (cp, -1)).contiguous())
    return by_sender.movedim(0, 2).flatten(2, 3)


def rotation_tables(hf_config: Any, head_dim: int, length: int) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines by position, with the frequencies that transformers gives this config."""
    rope = hf_config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config)
    angles = torch.outer(torch.arange(length).float(), frequencies)
    cos, sin = angles.cos() * scale, angles.sin() * scale
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
