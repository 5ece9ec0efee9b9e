"""RMSNorm and LayerNorm."""

from dataclasses import dataclass
from typing import Any

from hydratron.config.layout import Layout
from hydratron.model.layers import Cost, Sublayer
from hydratron.model.tensors import TensorSpec


@dataclass(frozen=True)
class Norm(Sublayer):
    """An RMSNorm, or with `rms` false a LayerNorm with its bias."""

    size: int
    eps: float
    rms: bool = True
    zero_centered: bool = False  # the gain is 1 + weight

    def tensors(self) -> list[TensorSpec]:
        bias = [] if self.rms else [TensorSpec("bias", (self.size,), init="zeros")]
        return [TensorSpec("weight", (self.size,), init="zeros" if self.zero_centered else "ones"), *bias]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        return Cost(0, self.size / layout.sequence_cuts, saved_fp32=1)

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.blocks import NormModule

        return NormModule(self, context)
