"""The two ways to write an objective."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hydratron.model.scores import TokenScores

if TYPE_CHECKING:
    from torch import Tensor

    from hydratron.model.head import Head
    from hydratron.model.micro_batch import MicroBatch

    # The loss, or the loss and metrics. Each is summed, and then divided by the step's supervised tokens.
    # A metric named "loss" is reported in place of the loss, which leaves auxiliary terms out of it.
    Result = Tensor | tuple[Tensor, dict[str, Tensor]]


class Objective:
    """Any loss that is a sum over rows."""

    def __call__(self, hidden: Tensor, head: Head, batch: MicroBatch) -> Result:
        """`hidden` is the last norm's output for whole rows: [rows, positions, hidden]."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(hidden, head, batch)")


class TokenObjective(Objective):
    """A loss for each supervised token. It runs as fast as the built-in one, in as little memory."""

    def token_loss(self, scores: TokenScores) -> Result:
        """Each tensor, given and returned, is [tokens]."""
        raise NotImplementedError(f"{type(self).__name__} must define token_loss(scores)")

    def __call__(self, hidden: Tensor, head: Head, batch: MicroBatch) -> Result:
        """The same with ordinary gradients, for a subclass to build on. Tensors are [rows, positions]."""
        scores = head.scores(hidden, batch.labels)
        loss, metrics = with_metrics(self.token_loss(TokenScores(*(each.flatten() for each in scores))))

        def supervised(values: Tensor) -> Tensor:
            return values.view_as(batch.labels).where(batch.mask, 0)

        return supervised(loss), {name: supervised(values) for name, values in metrics.items()}


def with_metrics(result: Result) -> tuple[Tensor, dict[str, Tensor]]:
    return result if isinstance(result, tuple) else (result, {})
