"""Rows become arrays here. This is the only place where a rank reads tokens."""

from dataclasses import dataclass

import numpy as np
import xxhash

from hydratron.data.cache.entry import Piece, Row
from hydratron.data.formats import formats
from hydratron.data.stream.window import Cutting
from hydratron.errors import UserError

IGNORE = -100  # the label of a position without a target
DIGEST_MODULUS = 2**48  # a sum of digests below this is exact in a float64, and so in JSON and wandb


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's rows of a global batch."""

    tokens: np.ndarray  # int64 [rows, seq_len]; padding is 0
    labels: np.ndarray  # int64 [rows, seq_len]; labels[i, t] is tokens[i, t + 1], or IGNORE
    digest: int  # summed over the ranks modulo DIGEST_MODULUS, it is the same on every layout
    # int64 [rows, seq_len], 0 where a document or the padding starts; None where each row is one document
    positions: np.ndarray | None = None


def rank_slice(global_batch: int, rank: int, world_size: int) -> range:
    """The places in the global batch that belong to a data-parallel rank."""
    if not 0 <= rank < world_size:
        raise ValueError(f"There is no rank {rank} in a world of {world_size}.")
    if global_batch < 1 or global_batch % world_size:
        raise UserError(
            f"A global batch of {global_batch} cannot be shared among {world_size} data-parallel ranks. "
            f"Set trainer.global_batch to a multiple of {world_size}."
        )
    rows = global_batch // world_size
    return range(rank * rows, (rank + 1) * rows)


def make_batch(rows: list[Row], places: range, cut: Cutting) -> Batch:
    tokens, labels = np.empty((2, len(rows), cut.seq_len), np.int64)
    positions = np.empty_like(tokens) if cut.positions else None
    digest = 0
    for number, (row, place) in enumerate(zip(rows, places, strict=True)):
        row_tokens, row_labels, size = tokens[number], labels[number], 0
        for entry, start, stop in row:
            row_tokens[size : size + stop - start] = entry.tokens[start:stop]
            size += stop - start
        if size < cut.seq_len:
            row_tokens[size:] = 0
        targets = max(size - 1, 0)
        row_labels[:targets] = row_tokens[1 : targets + 1]
        row_labels[targets:] = IGNORE
        if positions is not None:
            positions[number] = _isolate(row, row_labels, cut)
        digest += xxhash.xxh3_64_intdigest(row_tokens, place)
    return Batch(tokens, labels, digest % DIGEST_MODULUS, positions)


def _isolate(row: Row, labels: np.ndarray, cut: Cutting) -> np.ndarray:
    """Take away the labels that cross a boundary or lie outside a reply, and return the row's positions."""
    begins, target = np.zeros(cut.seq_len + 1, bool), np.ones(cut.seq_len + 1, bool)
    size = 0
    for piece in row:
        if piece.entry.has_replies:
            begins[size] = True
            target[size : size + piece.stop - piece.start] = piece.in_reply()
        elif cut.isolate:
            begins[size] = begins[size + _later_documents(piece, cut)] = True
        size += piece.stop - piece.start
    begins[size] = True  # the padding
    labels[begins[1:] | ~target[1:]] = IGNORE
    places = np.arange(cut.seq_len)
    return places - np.maximum.accumulate(places * begins[:-1])


def _later_documents(piece: Piece, cut: Cutting) -> np.ndarray:
    """Where documents begin, counted from the piece's start."""
    entry, start, stop = piece
    if formats()[entry.shard.format].documents:
        return entry.starts[slice(*entry.starts.searchsorted([start, stop]))] - start
    return np.flatnonzero(entry.tokens[start:stop] == cut.separator) + 1
