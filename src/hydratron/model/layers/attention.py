"""Causal self-attention."""

from dataclasses import dataclass, replace
from typing import Any

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.norm import Norm
from hydratron.model.limits import WINDOW_QUERIES
from hydratron.model.tensors import TensorSpec, linear_tensors


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise UserError(f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}")


@dataclass(frozen=True)
class Attention(Sublayer):
    """Grouped-query attention (GQA), with one fused projection for queries, keys and values."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: bool = True
    window: int | None = None  # of a sliding window
    qkv_bias: bool = False
    proj_bias: bool = False
    qk_norm: Norm | None = None

    def __post_init__(self) -> None:
        check_heads(self.heads, self.kv_heads)
        if self.window is not None and self.window < 1:
            raise UserError("sliding_window must be at least 1, or null for none")

    def tensors(self) -> list[TensorSpec]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        by_group = {"split": 0, "query_groups": self.kv_heads}
        norms = [
            replace(spec, name=f"{part}_layernorm.{spec.name}", role=f"{part}_norm")
            for part in "qk"
            for spec in (self.qk_norm.tensors() if self.qk_norm else ())
        ]
        return [
            *linear_tensors(
                "linear_qkv", "qkv", (queries, keys, keys), self.hidden, self.qkv_bias, **by_group
            ),
            *norms,
            *linear_tensors(
                "linear_proj", "proj", (self.hidden,), queries, self.proj_bias, split=1, init="residual"
            ),
        ]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        tp, cp, normed = layout.tp, layout.cp, bool(self.qk_norm)
        queries, keys = self.heads * self.head_dim / tp, self.kv_heads * self.head_dim / tp
        fused = queries + 2 * keys
        if cp > 1:  # attention gets copies from the other ranks, and sends its output back
            saved = 3 * queries + 2 * (queries if self.kv_heads // tp % cp else keys) + normed * fused
        else:  # the values keep the fused projection alive, beside the output and any rotated copies
            saved = fused + (queries + keys) * self.rotary + queries
        saved += self.hidden / layout.sequence_cuts + normed * queries * (self.kv_heads > tp)
        if (
            reach := min(self.window or seq_len, seq_len)
        ) < seq_len:  # blocks are joined, and each has a mask
            saved += queries * (cp == 1) + min(seq_len, reach + WINDOW_QUERIES) * cp / micro_batch
        seen = reach - reach * reach / (2 * seq_len)  # the keys that the causal mask leaves a query
        return Cost(
            flops=matrix_flops(self) + 12 * self.heads * self.head_dim * seen,
            saved=saved,
            saved_fp32=self.heads / tp,  # the softmax's totals
            sent={"tp": 2 * self.hidden, "cp": 2 * (queries + keys)},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.attention import AttentionModule

        return AttentionModule(self, context)
