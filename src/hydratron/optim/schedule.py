"""The learning rate as a share of its peak. It is a function of the step alone, so it needs no state."""

import math
from collections.abc import Callable
from functools import partial

from hydratron.config.optim import OptimConfig
from hydratron.errors import UserError

Schedule = Callable[[int, int], float]  # from the step, which counts from 1, and the run's steps

# From the steps that are left, those after the warm-up, and those of `optim.decay`: a height from 1 to 0.
_SHAPES: dict[str, Callable[[int, int, float], float]] = {
    "constant": lambda left, after, decay: 1.0,
    "linear": lambda left, after, decay: left / after,
    "cosine": lambda left, after, decay: (1 - math.cos(math.pi * left / after)) / 2,
    "wsd": lambda left, after, decay: min(1.0, left / max(1.0, min(decay, after))),
}


def build_schedule(cfg: OptimConfig) -> Schedule:
    if isinstance(plugin := cfg.schedule, str):
        return partial(_built_in, cfg, _SHAPES[plugin])
    function = plugin.as_function("step", "steps")

    def checked(step: int, steps: int) -> float:
        if not 0 <= (factor := float(function(step, steps))) < math.inf:
            raise UserError(f"{plugin.target} gives {factor} at step {step}, which is no share of optim.lr")
        return factor

    return checked


def _built_in(cfg: OptimConfig, shape: Callable[[int, int, float], float], step: int, steps: int) -> float:
    warmup = round(cfg.warmup * steps if cfg.warmup < 1 else cfg.warmup)
    if step <= warmup:
        return step / warmup
    # The rate that a step uses is the one at its start, so a final ratio of 0 wastes no step.
    height = shape(steps - step + 1, steps - warmup, cfg.decay * steps)
    return cfg.final_lr_ratio + (1 - cfg.final_lr_ratio) * height
