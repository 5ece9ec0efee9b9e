"""torch's fused AdamW, with no weight decay on norms and biases."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from hydratron.config.schema import OptimConfig
from hydratron.optim.slots import Slot


class AdamW:
    def __init__(self, cfg: OptimConfig, slots: Sequence[Slot]) -> None:
        self._cfg = cfg
        self._slots = [slot for slot in slots if slot.stop]
        for slot in self._slots:
            slot.moments = {name: torch.zeros_like(slot.main) for name in ("exp_avg", "exp_avg_sq")}

    def step(self, lr: float, divisor: Tensor, skip: Tensor, updates: Tensor) -> None:
        """Divide the gradients and apply them unless `skip` is 1, all inside the kernel."""
        for decays in (True, False):
            slots = [slot for slot in self._slots if bool(slot.shard.spec.columns) == decays]
            adamw(
                [slot.main for slot in slots],
                [slot.grad for slot in slots],
                [slot.moments["exp_avg"] for slot in slots],
                [slot.moments["exp_avg_sq"] for slot in slots],
                [],
                list(updates.float().repeat(len(slots))),
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                maximize=False,
                beta1=self._cfg.beta1,
                beta2=self._cfg.beta2,
                eps=self._cfg.eps,
                lr=lr,
                weight_decay=self._cfg.weight_decay if decays else 0.0,
            )
