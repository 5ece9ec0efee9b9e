"""DeepSeek-V3's way to balance experts without a loss: a bias steers tokens away from the busy ones."""

from torch import Tensor

from hydratron.model.layers.experts import ROUTER_BIAS
from hydratron.model.tensors import TensorSpec
from hydratron.optim.rule import UpdateRule


class RouterBalance(UpdateRule):
    """The router leaves each expert's excess load in the bias's gradient, which Megatron sums."""

    def __init__(self, rate: float) -> None:
        self._rate = rate

    def claims(self, spec: TensorSpec) -> bool:
        return spec.role == ROUTER_BIAS

    def update(self, weights: Tensor, grad: Tensor, *_: object) -> None:  # type: ignore[override]
        weights.sub_(grad.sign(), alpha=self._rate)
