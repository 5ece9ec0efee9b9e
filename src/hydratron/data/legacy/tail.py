"""Holding out the end of a corpus."""

from typing import NamedTuple

import numpy as np

from hydratron.data.cache.entry import Entry
from hydratron.data.hold_out import VAL_FRACTION, VAL_MAX_BYTES, rough_size
from hydratron.data.shard import Shard, Split


class Range(NamedTuple):
    """Consecutive tokens of a shard, between two shares of its length."""

    low: float
    high: float

    def spans(self, entry: Entry) -> list[tuple[int, int]]:
        return [(_boundary(entry, self.low), _boundary(entry, self.high))]


def hold_out_tail(shards: list[Shard], fraction: float | None) -> tuple[Split, float]:
    """Also returns the share of the last training shard that is trained on."""
    largest = max(shard.size for shard in shards)
    total = sum(rough_size(shard, largest) for shard in shards)
    wanted = total * (VAL_FRACTION if fraction is None else fraction)
    if fraction is None:
        wanted = min(wanted, VAL_MAX_BYTES / 2 ** largest.bit_length())
    train, validation, cut = list(shards), [], 1.0
    while wanted > 1e-12:
        shard = train.pop()
        if (size := rough_size(shard, largest)) > wanted:
            cut = 1 - wanted / size
            train.append(shard._replace(part=Range(0.0, cut)))
            shard = shard._replace(part=Range(cut, 1.0))
        validation.append(shard)
        wanted -= size
    return Split(train, validation[::-1]), cut


def _boundary(entry: Entry, share: float) -> int:
    size = len(entry.tokens)
    if share in (0, 1):
        return int(share) * size
    if entry.has_replies:  # whole conversations, and at least one held out
        count = len(entry.starts)
        return int(entry.starts[min(count - 1, max(1, round(share * count)))])
    if entry.row_length:
        rows = -(-size // entry.row_length)
        return min(size, max(1, min(rows - 1, round(share * rows))) * entry.row_length)
    # Keep documents whole, unless that would more than halve or double what is held out.
    held = max(2, round((1 - share) * size))
    low, high = np.searchsorted(entry.starts, [max(1, size - 2 * held), size - max(2, held // 2)])
    near = entry.starts[low:high]
    return int(near[np.abs(near - (size - held)).argmin()]) if len(near) else max(0, size - held)
