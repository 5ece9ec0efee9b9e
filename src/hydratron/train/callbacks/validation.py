"""The built-in evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hydratron.train.callbacks import Callback

if TYPE_CHECKING:
    from hydratron.train.trainer import Trainer


class Validate(Callback):
    """Scores the validation set every `trainer.eval_every` steps, and at the last."""

    def after_step(self, trainer: Trainer, metrics: dict[str, Any]) -> dict[str, Any] | None:
        return trainer.evaluate() if trainer.is_evaluated else None
