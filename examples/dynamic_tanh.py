"""A norm, or rather its replacement: the dynamic tanh (arXiv 2503.10622).

python train.py +experiment=tiny code.dir=examples \\
    model.norm._target_=dynamic_tanh.DynamicTanh model.norm.alpha=10
"""

import torch
from torch import Tensor, nn


class DynamicTanh(nn.Module):
    tokenwise = True

    def __init__(self, hidden_size: int, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(float(alpha)))
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * torch.tanh(self.alpha * x)
