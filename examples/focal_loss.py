"""An objective for each token: the focal loss (arXiv 1708.02002), which discounts what is already easy.

python train.py +experiment=tiny code.dir=examples objective._target_=focal_loss.FocalLoss objective.gamma=1
"""

from typing import Any

from torch import Tensor

from hydratron.api import TokenObjective


class FocalLoss(TokenObjective):
    def __init__(self, gamma: float = 2.0) -> None:
        self.gamma = gamma

    def token_loss(self, scores: Any) -> tuple[Tensor, dict[str, Tensor]]:
        cross_entropy = -scores.log_prob
        difficulty = (1 - scores.log_prob.exp()).clamp(min=1e-6)
        return difficulty**self.gamma * cross_entropy, {"cross_entropy": cross_entropy}
