"""torch's fused AdamW."""

from collections import defaultdict

from torch.optim.adamw import adamw

from hydratron.config.optim import OptimConfig
from hydratron.optim.rule import Claim, Segment, Settings, Update, UpdateRule


class AdamW(UpdateRule):
    """One kernel for each parameter group divides the gradients and applies them, or skips."""

    moments = ("exp_avg", "exp_avg_sq")

    def __init__(self, cfg: OptimConfig) -> None:
        self._cfg = cfg
        self._groups: dict[Settings, list[Segment]] = defaultdict(list)

    def attach(self, claim: Claim) -> None:
        for segment in claim.segments:
            self._groups[segment.settings].append(segment)

    def step(self, update: Update) -> None:
        for settings, segments in self._groups.items():
            adamw(
                [each.weights for each in segments],
                [each.grad for each in segments],
                [each.moments["exp_avg"] for each in segments],
                [each.moments["exp_avg_sq"] for each in segments],
                [],
                list(update.earlier.float().repeat(len(segments))),
                fused=True,
                grad_scale=update.divisor,
                found_inf=update.skip,
                amsgrad=False,
                maximize=False,
                beta1=self._cfg.beta1,
                beta2=self._cfg.beta2,
                eps=self._cfg.eps,
                lr=settings.lr * update.lr_factor,
                weight_decay=settings.weight_decay or 0.0,
            )
