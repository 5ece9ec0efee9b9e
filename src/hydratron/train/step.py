"""One step: forward and backward over the micro-batches, then the update."""

from typing import Any

import torch
import torch.distributed as dist

from hydratron.config.optim import OptimConfig
from hydratron.metrics.timers import Timers
from hydratron.model.head import LossFunction
from hydratron.model.micro_batch import MicroBatch
from hydratron.model.modules.context import Terms
from hydratron.model.parallel import ParallelModel
from hydratron.optim.optimizer import Optimizer
from hydratron.optim.schedule import build_schedule


class TrainStep:
    """Its results stay on the device, and nothing in it waits for the device."""

    def __init__(
        self, cfg: OptimConfig, model: ParallelModel, loss: LossFunction, optimizer: Optimizer, timers: Timers
    ) -> None:
        self.model, self.loss, self.optimizer, self.timers = model, loss, optimizer, timers
        self._schedule, self._peak_lr = build_schedule(cfg), cfg.peak_lr

    def run(self, micro_batches: list[MicroBatch], step: int, steps: int) -> tuple[dict[str, Any], Terms]:
        """The metrics that all ranks have, and this rank's share of those that are summed when logged."""
        timers, lr_factor = self.timers, self._schedule(step, steps)
        with timers.phase("optimizer"):
            for chunk in self.model.chunks:
                chunk.zero_grad_buffer()
        terms = self.model.run(micro_batches, self.loss, training=True)
        with timers.phase("optimizer"):
            sums = torch.stack([terms.pop("loss"), terms.pop("tokens"), self.optimizer.squared_grad_norm()])
        with timers.phase("grad_sync"):
            dist.all_reduce(sums)
        with timers.phase("optimizer"):
            tokens = sums[1].clamp(min=1)
            loss, grad_norm = sums[0] / tokens, sums[2].sqrt() / tokens
            self.optimizer.step(lr_factor, loss, grad_norm, tokens)
        metrics = {"train/loss": loss, "train/grad_norm": grad_norm, "train/lr": self._peak_lr * lr_factor}
        return metrics, {f"train/{name}": share / tokens for name, share in terms.items()}
