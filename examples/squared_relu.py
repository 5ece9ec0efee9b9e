"""An MLP: Primer's squared ReLU (arXiv 2109.08668), here in the first layer alone.

python train.py +experiment=tiny code.dir=examples \\
    model.mlp._target_=squared_relu.SquaredRelu model.mlp.layers=[0]
"""

from torch import Tensor, nn


class SquaredRelu(nn.Module):
    tokenwise = True  # no position looks at another, so Hydratron need not gather or part them

    def __init__(self, hidden_size: int, expansion: int = 4) -> None:
        super().__init__()
        self.expand = nn.Linear(hidden_size, expansion * hidden_size, bias=False)
        self.contract = nn.Linear(expansion * hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(x).relu().square())
