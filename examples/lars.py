"""A torch optimizer: LARS (arXiv 1708.03888), which scales each tensor's step by that tensor's norm.

python train.py +experiment=tiny code.dir=examples optim=torch optim.torch._target_=lars.Lars optim.lr=3e-3
"""

from collections.abc import Iterable

import torch


class Lars(torch.optim.Optimizer):
    def __init__(self, params: Iterable, lr: float, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                trust = param.norm().clamp(min=1e-3) / param.grad.norm().clamp(min=1e-12)
                velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                velocity.mul_(group["momentum"]).add_(param.grad * trust)
                param.sub_(velocity, alpha=group["lr"])
