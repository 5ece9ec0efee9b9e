"""DeepSeek's multi-head latent attention (MLA)."""

from dataclasses import dataclass, replace
from typing import Any

from hydratron.config.layout import Layout
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.attention import keys_seen
from hydratron.model.layers.norm import Norm
from hydratron.model.tensors import TensorSpec, linear_tensors

LATENT_EPS = 1e-6  # transformers fixes it, whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentAttention(Sublayer):
    """Keys and values, and usually queries, go through a narrow latent. All heads share one rotary key."""

    hidden: int
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_dim: int  # of the part of a query or key that is not rotated
    rotary_dim: int
    value_dim: int
    scale: float
    interleaved: bool  # rotation pairs neighbours, not the two halves
    bias: bool = False

    def tensors(self) -> list[TensorSpec]:
        hidden, heads = self.hidden, self.heads
        specs = []
        if self.query_rank:
            specs += self._latent("q", self.query_rank, 0)
        queries, role = heads * (self.plain_dim + self.rotary_dim), "q_up" if self.query_rank else "q"
        keys_and_values = heads * (self.plain_dim + self.value_dim)
        values, last = heads * self.value_dim, {"split": 1, "init": "residual"}
        return [
            *specs,
            *linear_tensors("linear_q_up_proj", role, (queries,), self.query_rank or hidden, split=0),
            *self._latent("kv", self.kv_rank, self.rotary_dim),
            *linear_tensors("linear_kv_up_proj", "kv_up", (keys_and_values,), self.kv_rank, split=0),
            *linear_tensors("linear_proj", "proj", (hidden,), values, self.bias, **last),
        ]

    def _latent(self, part: str, rank: int, more: int) -> list[TensorSpec]:
        (norm,) = Norm(rank, LATENT_EPS).tensors()
        return [
            *linear_tensors(
                f"linear_{part}_down_proj", f"{part}_down", (rank + more,), self.hidden, self.bias
            ),
            replace(norm, name=f"{part}_latent_norm.weight", role=f"{part}_latent_norm"),
        ]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        key, heads = self.plain_dim + self.rotary_dim, self.heads / layout.tp
        latents = 2 * ((self.query_rank or 0) + self.kv_rank)
        return Cost(
            flops=matrix_flops(self) + 6 * self.heads * (key + self.value_dim) * keys_seen(seq_len),
            saved=(self.hidden + latents) / layout.sequence_cuts
            + heads * (4 * max(key, self.value_dim) + self.value_dim),
            saved_fp32=heads,
            sent={"tp": self.hidden + latents / 2, "cp": 2 * heads * (key + self.value_dim)},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.latent_attention import LatentAttentionModule

        return LatentAttentionModule(self, context)
