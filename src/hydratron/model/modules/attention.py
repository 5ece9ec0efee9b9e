"""Grouped-query attention on any layout."""

import math

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from hydratron.model.kernels.attention import Scoring, attend
from hydratron.model.layers.attention import Attention
from hydratron.model.modules.blocks import NormModule
from hydratron.model.modules.context import BuildContext, LayerInputs
from hydratron.model.modules.ulysses import heads_for_positions, of_own_heads, positions_for_heads


class AttentionModule(nn.Module):
    """Tensors are [positions, rows, heads, head size] between the two linear layers."""

    q_layernorm: NormModule
    k_layernorm: NormModule

    def __init__(self, attention: Attention, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.rotate = attention, context.kernels.rotate
        self.tp, self.cp = context.layout.tp, context.layout.cp
        self.linear_qkv = context.linear("linear_qkv")
        # By these names Megatron knows to sum their gradients over the heads of all ranks.
        for part, norm in attention.norms().items():
            kind = _NormOverHeads if attention.qk_norm_spans_heads else NormModule
            self.add_module(f"{part}_layernorm", kind(norm, context, f"{part}_layernorm."))
        self.sinks = context.parameter("sinks") if attention.sinks else None
        self.linear_proj = context.linear("linear_proj")

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        spec = self.spec
        q, k, v = self._own_heads(self.linear_qkv(x))
        if spec.output_gate:
            q, gate = q.chunk(2, -1)
        if spec.qk_norm:
            q, k = self.q_layernorm(q), self.k_layernorm(k)
        if k.shape[2] % self.cp:
            k, v = (part.repeat_interleave(q.shape[2] // part.shape[2], dim=2) for part in (k, v))
        q, k, v = map(heads_for_positions, (q, k, v))
        if spec.rotary:
            q, k = (self.rotate(part, *inputs.rotations[spec.layer_type]) for part in (q, k))
        sinks = None if self.sinks is None else of_own_heads(self.sinks)
        scoring = Scoring(spec.window, spec.scale, spec.score_cap, sinks)
        out = positions_for_heads(attend(q, k, v, scoring, inputs.document_lengths))
        return self.linear_proj((out * gate.sigmoid() if spec.output_gate else out).flatten(2))

    def _own_heads(self, fused: Tensor) -> tuple[Tensor, ...]:
        size, per_group = self.spec.head_dim, self.spec.heads // self.spec.kv_heads
        if is_shared := self.spec.kv_heads % self.tp:  # a rank's rows then are no whole query groups
            fused = _from_all_ranks(fused).movedim(0, 2).flatten(2)
        query = size * (1 + self.spec.output_gate)
        groups = fused.unflatten(-1, (-1, per_group * query + 2 * size))
        q, k, v = groups.split([per_group * query, size, size], -1)
        parts = q.unflatten(-1, (per_group, query)).flatten(2, 3), k, v
        return tuple(map(_own_share, parts)) if is_shared else parts


class _NormOverHeads(NormModule):
    """One RMSNorm over the heads of all ranks."""

    def forward(self, x: Tensor, inputs: LayerInputs | None = None) -> Tensor:
        if mpu.get_tensor_model_parallel_world_size() == 1:
            return super().forward(x.flatten(2)).view(x.shape)
        mean_square = _from_all_ranks(x.float().square().mean((2, 3), keepdim=True)).mean(0)
        weight = _own_share(self.weight.view(-1, x.shape[-1]))
        return (x * torch.rsqrt(mean_square + self.eps) * weight).to(x.dtype)


def _own_share(every: Tensor) -> Tensor:
    """This rank's of all heads, where several ranks may need the same one."""
    heads, tp = every.shape[-2], mpu.get_tensor_model_parallel_world_size()
    repeated = every.repeat_interleave(math.lcm(heads, tp) // heads, dim=-2)
    return repeated.chunk(tp, -2)[mpu.get_tensor_model_parallel_rank()].contiguous()


def _from_all_ranks(x: Tensor) -> Tensor:
    """Stacked over the tensor-parallel ranks. Going backward, their gradients are summed."""
    return gather_from_sequence_parallel_region(x[None])
