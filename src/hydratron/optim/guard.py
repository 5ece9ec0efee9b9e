"""Decide on the device whether an update is applied, so that all ranks agree and none waits for it."""

import torch
from torch import Tensor

SPIKE_MEMORY = 0.9
_NAMES = ("updates", "skipped", "nonfinite_run", "longest_nonfinite_run", "usual_loss")


class UpdateGuard:
    """Skips an update whose loss or gradient is not finite, or whose loss is a spike."""

    def __init__(self, spike_factor: float | None, device: torch.device) -> None:
        self._spike_factor = spike_factor
        self._values = torch.zeros(len(_NAMES), dtype=torch.float64, device=device)
        self.updates, self._skipped, self._run, self._longest_run, self._usual_loss = self._values

    def should_skip(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        nonfinite = ~(grad_norm.float().isfinite() & loss.isfinite())
        self._run.add_(1).mul_(nonfinite)
        self._longest_run.clamp_(min=self._run)
        usual = torch.where(self._usual_loss > 0, self._usual_loss, loss)
        skip = nonfinite | (loss > self._spike_factor * usual) if self._spike_factor else nonfinite
        # Spikes count too, so that a lasting change of the data soon stops being one.
        self._usual_loss.copy_(torch.where(nonfinite, self._usual_loss, loss.lerp(usual, SPIKE_MEMORY)))
        return skip.float()

    def count(self, skip: Tensor) -> None:
        self._skipped.add_(skip)
        self.updates.add_(1 - skip)

    def state_dict(self) -> dict[str, float]:
        """Waits for the device."""
        return dict(zip(_NAMES, self._values.tolist(), strict=True))

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._values.copy_(torch.tensor([state[name] for name in _NAMES], dtype=torch.float64))
