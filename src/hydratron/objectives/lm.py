"""Next-token cross-entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hydratron.objectives.base import TokenObjective

if TYPE_CHECKING:
    from hydratron.model.scores import TokenScores
    from hydratron.objectives.base import Result


class LanguageModelling(TokenObjective):
    """Cross-entropy, and optionally PaLM's z-loss, which keeps the logits from drifting."""

    def __init__(self, z_loss: float = 0.0) -> None:
        self.z_loss = z_loss

    def token_loss(self, scores: TokenScores) -> Result:
        if not self.z_loss:
            return -scores.log_prob
        drift = scores.log_z.square()
        return self.z_loss * drift - scores.log_prob, {"loss": -scores.log_prob, "z_loss": drift}
