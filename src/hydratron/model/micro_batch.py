"""A micro-batch on the device. Whatever depends on the data is worked out on the host, so no step waits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hydratron.data import IGNORE, Batch
from hydratron.model.sequence import own_positions


@dataclass(frozen=True)
class MicroBatch:
    """The rows that a rank computes at a time."""

    tokens: Tensor  # [rows, positions]
    labels: Tensor  # [rows, positions]: the next token, or IGNORE (-100) where there is nothing to predict
    positions: Tensor  # [rows, positions], counted from each document's start; one row where all are alike
    row_weights: Tensor  # [rows]: the supervised tokens in each
    document_lengths: list[int] | None  # row after row; None where each row is one document
    supervised: Tensor  # indices into this context-parallel rank's [positions x rows]
    targets: Tensor  # the label at each of those

    @property
    def mask(self) -> Tensor:
        """[rows, positions]: whether there is something to predict."""
        return self.labels != IGNORE


def to_micro_batch(batch: Batch, rows: slice, device: torch.device) -> MicroBatch:
    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    tokens, labels = batch.tokens[rows], batch.labels[rows]
    targets = labels[:, own_positions(tokens.shape[1])].T.ravel()
    supervised = np.flatnonzero(targets != IGNORE)
    lengths = None
    if batch.positions is None:
        positions = np.arange(tokens.shape[1])[None]
    else:
        positions = batch.positions[rows]
        lengths = np.diff(np.flatnonzero(positions.ravel() == 0), append=positions.size).tolist()
    return MicroBatch(
        tokens=send(tokens),
        labels=send(labels),
        positions=send(positions),
        supervised=send(supervised),
        targets=send(targets[supervised]),
        row_weights=send((labels != IGNORE).sum(1, dtype=np.float32)),
        document_lengths=lengths,
    )
