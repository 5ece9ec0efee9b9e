"""An objective as the last pipeline stage applies it, on any layout."""

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydratron.config.schema import ObjectiveConfig
from hydratron.data import IGNORE, Batch
from hydratron.errors import UserError
from hydratron.metrics.timers import Timers
from hydratron.model.head import Head
from hydratron.model.micro_batch import MicroBatch, to_micro_batch
from hydratron.model.modules.context import STEP_METRICS, Terms
from hydratron.model.parallel import ParallelModel
from hydratron.model.scores import TokenScores
from hydratron.objectives.base import TokenObjective, with_metrics
from hydratron.objectives.lm import LanguageModelling

BUILT_IN = {"lm": LanguageModelling}


class Loss:
    """The model's `LossFunction`. `check` tries out a user's objective."""

    def __init__(self, cfg: ObjectiveConfig, model: ParallelModel, timers: Timers) -> None:
        self._layout, self._timers, self._target = model.layout, timers, cfg.target
        self.objective: Any
        if cfg.plugin is None:
            self.objective = BUILT_IN[cfg.kind](cfg.z_loss)
            return
        self.objective = cfg.plugin.as_function("hidden", "head", "batch")
        if isinstance(self.objective, torch.nn.Module):
            if any(param.requires_grad for param in self.objective.parameters()):
                raise UserError(
                    f"{cfg.target} has parameters, which no optimizer would train. Put them into a sublayer "
                    "such as model.norm, or call requires_grad_(False) on them."
                )
            self.objective.to(model.device)

    def __call__(self, hidden: Tensor, head: Head, batch: MicroBatch) -> tuple[Tensor, Terms]:
        with self._timers.part("objective") if self._target else nullcontext():
            if type(self.objective).__call__ is TokenObjective.__call__:
                root, terms = head.minimise(self._token_loss, hidden, batch)
                copies = self._layout.tp
            else:  # each context-parallel rank computes it for whole rows, and answers for an equal share
                root, terms = self._summed(self.objective(head.whole_rows(hidden), head, batch))
                root, copies = root / self._layout.cp, self._layout.tp * self._layout.cp
        return root, {name: total / copies for name, total in terms.items()}

    def _token_loss(self, scores: TokenScores) -> tuple[Tensor, Terms]:
        return self._summed(self.objective.token_loss(scores))

    def _summed(self, result: Any) -> tuple[Tensor, Terms]:
        loss, metrics = with_metrics(result)
        if not all(isinstance(value, Tensor) for value in (loss, *metrics.values())):
            raise UserError(f"{self._target} must return a tensor, or a tensor and a dict of tensors")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(f"the loss of {self._target} has no gradient; do not detach it")
        terms = {
            name: value.detach().sum(dtype=torch.float64)
            for name, value in ({"loss": loss} | metrics).items()
        }
        return loss.sum(), terms

    @torch.no_grad()
    def check(self, model: ParallelModel) -> None:
        """Refuse an objective that would depend on the micro-batch. The weights must be in place."""
        chunk, layout, random = model.modules[-1], model.layout, np.random.default_rng(0)
        if not (self._target and chunk.post_process):
            return
        arch, stateful = model.weights.arch, hasattr(self.objective, "state_dict")
        tokens = random.integers(arch.vocab, size=(2, model.seq_len))
        labels = np.roll(tokens, -1, 1)
        labels[:, -1] = labels[1, : model.seq_len // 3] = IGNORE
        shape = model.seq_len // layout.cp // layout.sequence_cuts, 2, arch.hidden
        hidden = torch.from_numpy(random.standard_normal(shape) * [[1], [3]]).to(model.device, model.dtype)
        state = copy.deepcopy(self.objective.state_dict()) if stateful else None

        def terms(rows: slice, labels: np.ndarray = labels) -> dict[str, float]:
            batch = to_micro_batch(Batch(tokens, labels, 0), rows, model.device)
            sums = self(hidden[:, rows].contiguous(), chunk.head(), batch)[1]
            if stateful:
                self.objective.load_state_dict(copy.deepcopy(state))
            return {name: float(total) for name, total in sums.items()}

        both, first, second = terms(slice(2)), terms(slice(1)), terms(slice(1, 2))
        if taken := both.keys() & {*STEP_METRICS, "aux_loss"}:
            raise UserError(f"{self._target} reports {taken.pop()!r}, which is a built-in metric; rename it")
        for name, total in terms(slice(1), np.full_like(labels, IGNORE)).items():
            if total != 0:
                raise UserError(
                    f"{self._target} gives {name}={total:.4g} for a row with nothing to predict, so padding "
                    "would count. Make the loss and each metric 0 wherever batch.mask is false."
                )
        tolerance = 1e-3 if model.dtype == torch.float32 else 2e-2
        for name, total in both.items():
            apart = first.get(name, 0.0), second.get(name, 0.0)
            if abs(total - sum(apart)) > tolerance * sum(map(abs, apart)) + 1e-4:
                raise UserError(
                    f"{self._target} gives {name}={total:.4g} for two rows, but {apart[0]:.4g} and "
                    f"{apart[1]:.4g} for each alone, so training would depend on the micro-batch. "
                    "Return sums, not means, use no random numbers, and let no row affect another."
                )
