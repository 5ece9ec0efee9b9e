"""A micro-batch on the device. Whatever depends on the data is worked out on the host, so no step waits."""

from dataclasses import dataclass, field

import numpy as np
import torch
from megatron.core import parallel_state as mpu
from torch import Tensor

from hydratron.data import IGNORE, Batch


@dataclass
class MicroBatch:
    tokens: Tensor  # [rows, this context-parallel rank's positions]
    positions: Tensor  # [all positions, rows], or [all positions, 1] where the rows are alike
    supervised: Tensor  # indices into this rank's [positions x rows]
    targets: Tensor  # one for each of those
    row_weights: Tensor  # supervised tokens in each whole row
    document_lengths: list[int] | None  # row after row; None where each row is one document
    rotation: tuple[Tensor, Tensor] | None = None
    balance: dict[int, Tensor] = field(default_factory=dict)  # each layer's expert-balancing loss


def context_slice(seq_len: int) -> slice:
    length = seq_len // mpu.get_context_parallel_world_size()
    return slice(mpu.get_context_parallel_rank() * length, (mpu.get_context_parallel_rank() + 1) * length)


def to_micro_batch(batch: Batch, rows: slice, device: torch.device) -> MicroBatch:
    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    tokens, labels = batch.tokens[rows], batch.labels[rows]
    mine = context_slice(tokens.shape[1])
    targets = labels[:, mine].T.ravel()
    supervised = np.flatnonzero(targets != IGNORE)
    lengths = None
    if batch.positions is None:
        positions = np.arange(tokens.shape[1])[None]
    else:
        positions = batch.positions[rows]
        lengths = np.diff(np.flatnonzero(positions.ravel() == 0), append=positions.size).tolist()
    return MicroBatch(
        tokens=send(tokens[:, mine]),
        positions=send(positions.T),
        supervised=send(supervised),
        targets=send(targets[supervised]),
        row_weights=send((labels != IGNORE).sum(1, dtype=np.float32)),
        document_lengths=lengths,
    )
