"""Multi-head latent attention. Every tensor-parallel rank has the latents, and its own heads."""

import torch
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from hydratron.model.kernels.attention import Scoring, attend
from hydratron.model.layers.latent_attention import LATENT_EPS, LatentAttention
from hydratron.model.layers.norm import Norm
from hydratron.model.modules.blocks import NormModule
from hydratron.model.modules.context import BuildContext, LayerInputs
from hydratron.model.modules.ulysses import heads_for_positions, positions_for_heads
from hydratron.model.sequence import whole_rows


class LatentAttentionModule(nn.Module):
    """A head's rotated channels come first here, which does not change its scores."""

    def __init__(self, attention: LatentAttention, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.rotate = attention, context.kernels.rotate
        self.sequence_parallel = context.layout.sequence_parallel
        if attention.query_rank:
            self.q_down = context.linear("linear_q_down_proj")
            self.q_norm = NormModule(Norm(attention.query_rank, LATENT_EPS), context, "q_latent_norm.")
        self.q_up = context.linear("linear_q_up_proj")
        self.kv_down = context.linear("linear_kv_down_proj")
        self.kv_norm = NormModule(Norm(attention.kv_rank, LATENT_EPS), context, "kv_latent_norm.")
        self.kv_up = context.linear("linear_kv_up_proj")
        self.linear_proj = context.linear("linear_proj")

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        spec, plain = self.spec, self.spec.plain_dim
        q = self.q_up(self.q_norm(self.q_down(x)) if spec.query_rank else x)
        latent, shared_key = self.kv_down(x).split([spec.kv_rank, spec.rotary_dim], -1)
        kv = self.kv_up(self.kv_norm(latent))
        q = heads_for_positions(q.unflatten(-1, (-1, plain + spec.rotary_dim)))
        k, v = heads_for_positions(kv.unflatten(-1, (-1, plain + spec.value_dim))).split(
            [plain, spec.value_dim], -1
        )
        # The heads of every rank add to this key's gradient.
        spread = (
            gather_from_sequence_parallel_region
            if self.sequence_parallel
            else copy_to_tensor_model_parallel_region
        )
        shared_key = self._rotated(whole_rows(spread(shared_key.contiguous())).unsqueeze(2), inputs)
        q, rotated = q.split([plain, spec.rotary_dim], -1)
        q = torch.cat([self._rotated(rotated, inputs), q], -1)
        k = torch.cat([shared_key.expand(-1, -1, k.shape[2], -1), k], -1)
        out = attend(q, k, v, Scoring(scale=spec.scale), inputs.document_lengths)
        return self.linear_proj(positions_for_heads(out).flatten(2))

    def _rotated(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        halves = x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.spec.interleaved else x
        return self.rotate(halves, *inputs.rotations[None])
