"""A callback with state: end the run once the validation loss has stopped falling.

python train.py +experiment=tiny code.dir=examples callbacks.stop._target_=early_stopping.EarlyStopping
"""

import math
from typing import Any

from hydratron.api import Callback


class EarlyStopping(Callback):
    def __init__(self, patience: int = 2, margin: float = 0.01) -> None:
        self.patience, self.margin = patience, margin
        self.best, self.waited = math.inf, 0

    def after_step(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if "val/loss" not in metrics:
            return
        if metrics["val/loss"] < self.best - self.margin:
            self.best, self.waited = metrics["val/loss"], 0
        else:
            self.waited += 1
        metrics["val/best_loss"] = self.best
        if self.waited >= self.patience:
            trainer.end()

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.best, self.waited = state["best"], state["waited"]
