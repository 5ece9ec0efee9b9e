"""The gated delta net, which is the linear attention of Qwen3.5."""

from dataclasses import dataclass
from typing import Any

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.mlp import check_activation
from hydratron.model.limits import DELTA_CHUNK
from hydratron.model.tensors import TensorSpec, linear_tensors


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    """Each value head keeps a matrix that decays, and that each token corrects towards its own value."""

    hidden: int
    heads: int  # of queries and keys
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    activation: str
    eps: float

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.value_heads % self.heads:
            raise UserError(
                f"linear_num_key_heads={self.heads} does not divide linear_num_value_heads={self.value_heads}"
            )

    def tensors(self) -> list[TensorSpec]:
        keys, values, count = self.heads * self.key_dim, self.value_heads * self.value_dim, self.value_heads
        by_head: dict[str, Any] = {"split": 0, "query_groups": self.heads}
        # Queries, keys and values; the output's gate; the strength of each correction; the decay.
        inputs = keys, keys, values, values, count, count
        conv = {"role": "delta_conv", "module_shape": (2 * keys + values, 1, self.conv_width), **by_head}
        return [
            *linear_tensors("in_proj", "delta_in", inputs, self.hidden, **by_head),
            TensorSpec("conv1d.weight", inputs[:3], (self.conv_width,), **conv),
            TensorSpec("A_log", (count,), init="log_uniform", split=0, role="delta_net"),
            TensorSpec("dt_bias", (count,), init="ones", split=0, role="delta_net"),
            TensorSpec("out_norm.weight", (self.value_dim,), init="ones", role="delta_norm"),
            *linear_tensors("out_proj", "delta_out", (self.hidden,), values, split=1, init="residual"),
        ]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        key, value, heads = self.key_dim, self.value_dim, self.value_heads / layout.tp
        fused = 2 * (self.heads * key / layout.tp + heads * value)
        return Cost(
            flops=matrix_flops(self) + 18 * self.value_heads * key * value,
            saved=self.hidden / layout.sequence_cuts + 3 * fused + heads * (5 * key + 6 * value),
            saved_fp32=heads * (6 * DELTA_CHUNK + key * value / DELTA_CHUNK),
            sent={"tp": 2 * self.hidden, "cp": fused + heads * value},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.delta_net import DeltaNetModule

        return DeltaNetModule(self, context)
