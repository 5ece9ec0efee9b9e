"""The objective on the validation set."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from hydratron.data import Batch
from hydratron.engine.ranks import Ranks
from hydratron.model.head import LossFunction
from hydratron.model.parallel import ParallelModel


@torch.no_grad()
def validate(
    model: ParallelModel, loss: LossFunction, batches: Iterable[Batch], ranks: Ranks
) -> dict[str, float]:
    """Each term per supervised token, and their count; or nothing without any. All ranks call it."""
    shares: Any = Counter()
    for batch in batches:
        shares.update(model.run(model.split(batch), loss, training=False))
    sums = ranks.add_up({name: float(share) for name, share in shares.items()})
    tokens = int(sums.pop("tokens", 0))
    return (
        {f"val/{name}": total / tokens for name, total in sums.items()} | {"val/tokens": tokens}
        if tokens
        else {}
    )
