"""An update rule: Lion (arXiv 2302.06675), which steps by the sign of its momentum.

python train.py +experiment=tiny code.dir=examples optim.rule._target_=lion.Lion optim.lr=1e-3
"""

from torch import Tensor

from hydratron.api import UpdateRule


class Lion(UpdateRule):
    moments = ("momentum",)

    def __init__(self, beta1: float = 0.9, beta2: float = 0.99) -> None:
        self.beta1, self.beta2 = beta1, beta2

    def update(
        self, weights: Tensor, grad: Tensor, moments: dict, lr: float, weight_decay: float, step: Tensor
    ) -> None:
        direction = moments["momentum"].lerp(grad, 1 - self.beta1).sign()
        weights.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr)
        moments["momentum"].lerp_(grad, 1 - self.beta2)
