"""Megatron's tensor-parallel linear layers, and one that every rank has all of."""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from hydratron.model.kernels.matmul import linear


class _FastWhenWhole:
    """Megatron's forward overlaps communication with products. Without any to overlap, ours is faster."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.config.tensor_model_parallel_size == 1:
            return linear(x, self.weight, self.bias)
        return super().forward(x)[0]  # type: ignore[misc]


class ColumnLinear(_FastWhenWhole, ColumnParallelLinear):
    """Each rank computes some of the outputs."""

    def __init__(self, megatron_config: Any, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(
            inputs, outputs, config=megatron_config, init_method=megatron_config.init_method, bias=bias
        )


class RowLinear(_FastWhenWhole, RowParallelLinear):
    """Each rank has some of the inputs, and their results are summed."""

    def __init__(self, megatron_config: Any, inputs: int, outputs: int, bias: bool) -> None:
        fixed = {"input_is_parallel": True, "skip_bias_add": False}
        super().__init__(
            inputs,
            outputs,
            config=megatron_config,
            init_method=megatron_config.init_method,
            bias=bias,
            **fixed,
        )


class WholeLinear(nn.Module):
    """Each rank applies all of it to its own positions."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
