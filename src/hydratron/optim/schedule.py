"""The learning rate as a function of the step alone, so that it needs no state."""

import math

from hydratron.config.schema import OptimConfig


def learning_rate(cfg: OptimConfig, step: int, steps: int) -> float:
    """For steps 1 to `steps`: a linear warm-up, then a cosine, or a plateau and a linear decay."""
    warmup = round(cfg.warmup * steps if cfg.warmup < 1 else cfg.warmup)
    if step <= warmup:
        return cfg.lr * step / warmup
    # The rate that a step uses is the one at its start, so a final ratio of 0 wastes no step.
    left = steps - step + 1
    if cfg.schedule == "cosine":
        height = (1 - math.cos(math.pi * left / (steps - warmup))) / 2
    else:
        height = min(1.0, left / max(1.0, min(cfg.decay * steps, steps - warmup)))
    return cfg.lr * (cfg.final_lr_ratio + (1 - cfg.final_lr_ratio) * height)
