"""The dense MLP, with or without a gate."""

from dataclasses import dataclass
from typing import Any

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.tensors import TensorSpec, linear_tensors

ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise UserError(f"the activation {name!r} is not supported; these are: {ACTIVATIONS}")


@dataclass(frozen=True)
class Mlp(Sublayer):
    """Two linear layers around an activation. With a gate, the first holds both the gate and the up part."""

    hidden: int
    width: int
    activation: str
    gated: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        check_activation(self.activation)

    def tensors(self) -> list[TensorSpec]:
        gate_and_up = (self.width,) * (1 + self.gated)
        return [
            *linear_tensors("linear_fc1", "fc1", gate_and_up, self.hidden, self.bias, split=0),
            *linear_tensors(
                "linear_fc2", "fc2", (self.hidden,), self.width, self.bias, split=1, init="residual"
            ),
        ]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        saved = self.hidden / layout.sequence_cuts + (2 + self.gated) * self.width / layout.tp
        return Cost(matrix_flops(self), saved, sent={"tp": 2 * self.hidden})

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.blocks import MlpModule

        return MlpModule(self, context)
