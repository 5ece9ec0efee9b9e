"""What the trainer needs to know about a model, whatever its family."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of one expert, in a mixture
    max_positions: int
    rope: dict[str, Any] | None  # None means learned positions
    windows: tuple[int | None, ...]  # each layer's sliding window
    activation: str
    gated: bool
    rms_norm: bool
    norm_eps: float
    tied: bool
    init_std: float
    frozen_id: int | None = None  # transformers gives the padding token's input embedding no gradient
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: int = 0
    top_k: int = 0
    normalize_top_k: bool = False

    def padded_vocab(self, tp: int) -> int:
        """Equal shards whose size suits tensor cores. The padding never affects a result."""
        return -(-self.vocab // (64 * tp)) * 64 * tp

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, counting only the attention scores that the causal mask keeps."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (2 + self.gated) * self.ffn * (self.top_k or 1) + self.experts
        weights = self.hidden * (self.layers * (attention + mlp) + self.vocab)
        reaches = (min(window or seq_len, seq_len) for window in self.windows)
        keys = sum(reach - reach * reach / (2 * seq_len) for reach in reaches)
        return 6 * weights + 12 * self.heads * self.head_dim * keys
