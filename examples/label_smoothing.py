"""An objective that needs all the logits: label smoothing, with the accuracy as a metric.

python train.py +experiment=tiny code.dir=examples objective._target_=label_smoothing.LabelSmoothing
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydratron.api import Objective


class LabelSmoothing(Objective):
    def __init__(self, amount: float = 0.1) -> None:
        self.amount = amount

    def __call__(self, hidden: Tensor, head: Any, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        loss, correct = head.map(self.of_logits, hidden, batch.labels).unbind(-1)
        return loss.sum(), {"accuracy": correct.sum()}

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Both are 0 where the label is -100, as there is nothing to predict."""
        loss = F.cross_entropy(logits, labels, label_smoothing=self.amount, reduction="none")
        return torch.stack([loss, logits.argmax(-1) == labels], -1)
