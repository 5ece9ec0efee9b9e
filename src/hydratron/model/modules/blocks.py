"""Norms, linear layers and the MLP. Parameter names are those of Megatron's own modules."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from hydratron.model.architecture import Architecture
from hydratron.model.inputs import MicroBatch
from hydratron.model.kernels.elementwise import Kernels, rms_norm
from hydratron.model.kernels.matmul import linear


@dataclass(frozen=True)
class Blueprint:
    """What every module is built from, beside Megatron's config."""

    arch: Architecture
    kernels: Kernels
    balance_coefficient: float = 0.0
    recompute: bool = False


class Norm(nn.Module):
    """Unlike Megatron's wrapper of torch's norms, this one works with sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.bias = None if config.normalization == "RMSNorm" else nn.Parameter(torch.zeros(hidden_size))
        for param in self.parameters():
            vars(param)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(x, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class _FastWhenWhole:
    """Megatron's forward overlaps communication with products. Without any to overlap, ours is faster."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.config.tensor_model_parallel_size == 1:
            return linear(x, self.weight, self.bias)
        return super().forward(x)[0]  # type: ignore[misc]


class ColumnLinear(_FastWhenWhole, ColumnParallelLinear):
    def __init__(self, config: Any, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, config=config, init_method=config.init_method, bias=bias)


class RowLinear(_FastWhenWhole, RowParallelLinear):
    def __init__(self, config: Any, inputs: int, outputs: int, bias: bool) -> None:
        fixed = {"input_is_parallel": True, "skip_bias_add": False}
        super().__init__(inputs, outputs, config=config, init_method=config.init_method, bias=bias, **fixed)


class Mlp(nn.Module):
    def __init__(self, config: Any, blueprint: Blueprint) -> None:
        super().__init__()
        self.arch, self.activate = blueprint.arch, blueprint.kernels.activate
        hidden, ffn, bias = self.arch.hidden, self.arch.ffn, self.arch.mlp_bias
        self.linear_fc1 = ColumnLinear(config, hidden, ffn * (1 + self.arch.gated), bias)
        self.linear_fc2 = RowLinear(config, ffn, hidden, bias)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        return self.linear_fc2(self.activate(self.linear_fc1(x), self.arch.activation, self.arch.gated))
