"""The norm and the dense MLP."""

import torch.nn.functional as F
from torch import Tensor, nn

from hydratron.model.kernels.elementwise import rms_norm
from hydratron.model.layers.mlp import Mlp
from hydratron.model.layers.norm import Norm
from hydratron.model.modules.context import BuildContext, LayerInputs


class NormModule(nn.Module):
    """Unlike Megatron's wrapper of torch's norms, this one works with sequence parallelism."""

    def __init__(self, norm: Norm, context: BuildContext, prefix: str = "") -> None:
        super().__init__()
        self.eps, self.zero_centered = norm.eps, norm.zero_centered
        self.weight = context.parameter(f"{prefix}weight")
        self.bias = None if norm.rms else context.parameter(f"{prefix}bias")

    def forward(self, x: Tensor, inputs: LayerInputs | None = None) -> Tensor:
        if self.bias is None:
            return rms_norm(x, self.weight, self.eps, self.zero_centered)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class MlpModule(nn.Module):
    """Between its two linear layers a rank has [positions, rows, its share of the width]."""

    def __init__(self, mlp: Mlp, context: BuildContext, prefix: str = "") -> None:
        super().__init__()
        self.mlp, self.activate = mlp, context.kernels.activate
        self.linear_fc1, self.linear_fc2 = (context.linear(f"{prefix}linear_fc{n}") for n in (1, 2))

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return self.linear_fc2(self.activate(self.linear_fc1(x), self.mlp.activation, self.mlp.gated))
