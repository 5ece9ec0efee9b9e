"""Code that runs between steps, on every rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydratron.train.trainer import Trainer


class Callback:
    """Define any of these. With `state_dict` and `load_state_dict`, its state is part of each checkpoint."""

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step of each start, with the weights and any saved state in place."""

    def after_step(self, trainer: Trainer, metrics: dict[str, Any]) -> dict[str, Any] | None:
        """After each update. Numbers that it adds to `metrics`, or returns, are logged with this step."""

    def on_end(self, trainer: Trainer) -> None:
        """After the last checkpoint of a start that finished or was stopped, but not after an error."""
