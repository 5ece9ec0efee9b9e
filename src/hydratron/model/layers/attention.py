"""Causal self-attention."""

import math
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


def keys_seen(seq_len: int, window: int | None = None) -> float:
    """By the average query, under the causal mask."""
    reach = min(window or seq_len, seq_len)
    return reach - reach * reach / (2 * seq_len)


@dataclass(frozen=True)
class Attention(Sublayer):
    """Grouped-query attention (GQA), with one fused projection for queries, keys and values."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: bool = True
    layer_type: str | None = None  # where each type has its own rope_parameters
    window: int | None = None  # of a sliding window
    qkv_bias: bool = False
    proj_bias: bool = False
    qk_norm: Norm | None = None
    qk_norm_spans_heads: bool = False
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    score_cap: float | None = None  # a soft cap
    sinks: bool = False  # each head has a learned score that takes its share of the softmax
    output_gate: bool = False  # each query is followed by a sigmoid gate for its head's output

    def __post_init__(self) -> None:
        check_heads(self.heads, self.kv_heads)
        if self.window is not None and self.window < 1:
            raise UserError("sliding_window must be at least 1, or null for none")

    def tensors(self) -> list[TensorSpec]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts, by_group = (queries * (1 + self.output_gate), keys, keys), {"query_groups": self.kv_heads}
        norms = [
            replace(spec, name=f"{part}_layernorm.{spec.name}", role=f"{part}_norm")
            for part, norm in self.norms().items()
            for spec in norm.tensors()
        ]
        sinks = [TensorSpec("sinks", (self.heads,), init="zeros", split=0, role="attention")] * self.sinks
        return [
            *linear_tensors("linear_qkv", "qkv", parts, self.hidden, self.qkv_bias, split=0, **by_group),
            *norms,
            *sinks,
            *linear_tensors(
                "linear_proj", "proj", (self.hidden,), queries, self.proj_bias, split=1, init="residual"
            ),
        ]

    def norms(self) -> dict[str, Norm]:
        if not (norm := self.qk_norm):
            return {}
        heads = {"q": self.heads, "k": self.kv_heads} if self.qk_norm_spans_heads else {"q": 1, "k": 1}
        return {part: replace(norm, size=count * self.head_dim) for part, count in heads.items()}

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        tp, cp, normed = layout.tp, layout.cp, bool(self.qk_norm)
        kv_heads = math.lcm(self.kv_heads, tp) // tp
        queries, keys = self.heads * self.head_dim / tp, kv_heads * self.head_dim
        fused = queries + 2 * keys
        if cp > 1:  # attention gets copies from the other ranks, and sends its output back
            saved = 3 * queries + 2 * (queries if kv_heads % cp else keys) + normed * fused
        else:  # the values keep the fused projection alive, beside the output and any rotated copies
            saved = fused + (queries + keys) * self.rotary + queries
        saved += self.hidden / layout.sequence_cuts + normed * queries * (self.kv_heads > tp)
        saved += 3 * queries * self.output_gate + fused * self.sinks
        if self.window and self.window < seq_len:  # blocks are joined, and each has a mask
            saved += queries * (cp == 1) + min(seq_len, self.window + WINDOW_QUERIES) * cp / micro_batch
        return Cost(
            flops=matrix_flops(self) + 12 * self.heads * self.head_dim * keys_seen(seq_len, self.window),
            saved=saved,
            saved_fp32=self.heads / tp,  # the softmax's totals
            sent={"tp": 2 * self.hidden + fused * tp * bool(self.kv_heads % tp), "cp": 2 * (queries + keys)},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.attention import AttentionModule

        return AttentionModule(self, context)
