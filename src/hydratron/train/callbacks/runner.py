"""Build a run's callbacks, and call them in order."""

from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from hydratron.config.compose import did_you_mean
from hydratron.config.schema import Config
from hydratron.errors import UserError
from hydratron.metrics.timers import CALLBACKS, Timers
from hydratron.train.callbacks.validation import Validate

HOOKS = ("on_start", "after_step", "on_end")


class Callbacks:
    """The built-in ones come first, so that the user's see their metrics."""

    def __init__(self, cfg: Config, timers: Timers) -> None:
        self._timers = timers
        self.own = {name: plugin.build() for name, plugin in cfg.callbacks.items() if plugin}
        for name, callback in self.own.items():
            _check_hooks(name, callback)
        self._all: list[tuple[str | None, Any]] = [(None, Validate()), *self.own.items()]

    def call(self, hook: str, trainer: Any) -> None:
        for name, callback in self._all:
            self._call(name, callback, hook, trainer)

    def after_step(self, trainer: Any, metrics: dict[str, Any]) -> dict[str, Any]:
        """What the callbacks added to the step's metrics."""
        seen = dict(metrics)
        for name, callback in self._all:
            seen |= self._call(name, callback, "after_step", trainer, seen) or {}
            for key, value in seen.items():
                is_array = isinstance(value, Tensor | np.ndarray) and value.ndim == 0
                if not (isinstance(key, str) and (is_array or isinstance(value, Real | np.bool_))):
                    raise UserError(
                        f"callbacks.{name} gave the metric {key!r} a value that is not one number"
                    )
                if key in metrics and value is not metrics[key]:
                    raise UserError(
                        f"callbacks.{name} changed the built-in metric {key}; choose another name"
                    )
        return {key: value for key, value in seen.items() if key not in metrics}

    def _call(self, name: str | None, callback: Any, hook: str, *arguments: Any) -> Any:
        if not hasattr(callback, hook):
            return None
        with self._timers.phase(f"{CALLBACKS}/{name}") if name else nullcontext():
            return getattr(callback, hook)(*arguments)


def _check_hooks(name: str, callback: Any) -> None:
    """A hook that is named as in another trainer would never be called."""
    known = f"The hooks are {', '.join(HOOKS)}."
    for method in dir(type(callback)):
        if method.startswith(("on_", "after_", "before_")) and method not in HOOKS:
            raise UserError(
                f"callbacks.{name} has {method}, which is no hook.{did_you_mean(method, HOOKS)} {known}"
            )
    if not any(hasattr(callback, hook) for hook in HOOKS):
        raise UserError(f"callbacks.{name} is no callback, as it has no hook. {known}")
