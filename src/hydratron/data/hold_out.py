"""Draws a validation set from all over a corpus that has none. The files alone decide it.

First some files are drawn, by size, as converting all of them would delay the start. Then each gives a share
of its documents, chosen so that every document of the corpus has the same chance.
"""

from typing import Any, NamedTuple

import numpy as np

from hydratron.data.cache.entry import Entry
from hydratron.data.shard import Shard, Split

VAL_FRACTION = 0.01
VAL_MAX_BYTES = 8 << 20  # the default holds out no more than this, which is a few million tokens
_DONOR_BYTES = 1 << 30  # about so much is converted for the validation set,
_FEWEST_DONORS, _MOST_DONORS = 4, 32  # in so many files
_WHOLE = 2048  # tokens. A document up to this length is cut only if it is a large part of the corpus.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 128, 8192  # tokens, of a document that is cut
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly between 0 and 1


def spread(count: int, among: int, seed: int = 0) -> np.ndarray:
    """One index from each of `count` equal stretches. Equal steps could fall in with the data's pattern."""
    bounds = np.arange(count + 1) * among // max(count, 1)
    return bounds[:-1] + (np.random.RandomState(seed).random_sample(count) * np.diff(bounds)).astype(np.int64)


def rough_size(shard: Shard, largest: int) -> float:
    """Only to a factor of two, so that line ends or a byte-order mark do not change what is held out."""
    return 0.5 ** (max(1, largest // shard.size).bit_length() - 1) if shard.size else 0


class Part(NamedTuple):
    """What a shard gives to validation, or with `held` false, the rest of it."""

    held: bool
    number: int  # among the shards that give
    share: float  # of the shard
    weight: float  # the shard's share of the corpus
    fraction: float  # of the corpus that is held out
    at_least: int  # so that a small corpus has a validation set too

    def spans(self, entry: Entry) -> list[tuple[int, int]]:
        if not len(entry.tokens):
            return []
        bounds = np.append(self._starts(entry), len(entry.tokens))
        units = len(bounds) - 1
        count = max(self.at_least, int(units * self.share + (0.5 + self.number * _GOLDEN) % 1))
        wanted = np.full(units, not self.held)
        wanted[spread(count, units, self.number)] = self.held
        edges = bounds[np.flatnonzero(np.diff(wanted, prepend=False, append=False))].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _starts(self, entry: Entry) -> np.ndarray:
        """Of the units that are held out whole: rows, records, or blocks of a very long document."""
        size = len(entry.tokens)
        if entry.row_length:
            return np.arange(0, size, entry.row_length)
        if entry.has_replies:
            return entry.record_starts
        corpus = size / self.weight
        wanted = self.fraction * corpus
        block = max(2, round(min(_LONGEST_BLOCK, max(wanted / 8, min(wanted, _SHORTEST_BLOCK)))))
        starts = np.union1d(entry.starts[entry.starts < size], [0])
        lengths = np.diff(starts, append=size)
        long = lengths > max(block, wanted, min(corpus / 10, max(2 * wanted, _WHOLE)))
        blocks = (
            start + np.arange(length // block) * length // (length // block)
            for start, length in zip(starts[long].tolist(), lengths[long].tolist(), strict=True)
        )
        return np.unique(np.concatenate([starts, *blocks]))


class Plan(NamedTuple):
    """All that the sizes of the files decided. A run saves it, as repairing a file changes its size."""

    fraction: float
    largest: int  # bytes
    total: float  # of the rough sizes
    donors: list[int] | None  # the shards that give; None is all

    @classmethod
    def of(cls, shards: list[Shard], asked: float | None, everywhere: bool, saved: Any = None) -> "Plan":
        """`everywhere` draws from every file. `saved` is kept if it was made for the same `asked`."""
        if saved and (plan := cls(**saved)).fraction == _fraction(asked, plan.largest, plan.total):
            return plan
        largest = max(shard.size for shard in shards)
        total = sum(rough_size(shard, largest) for shard in shards)
        plan = cls(_fraction(asked, largest, total), largest, total, None)
        if everywhere or not total or len(shards) <= plan._draws:
            return plan
        reached = np.floor(np.cumsum([0.5, *map(plan._chance, shards)]))
        return plan._replace(donors=np.flatnonzero(np.diff(reached)).tolist())

    def split(self, shards: list[Shard]) -> Split:
        train, validation = list(shards), []
        drawn = range(len(shards)) if self.donors is None else self.donors
        sizes = {index: rough_size(shards[index], self.largest) for index in drawn if index < len(shards)}
        first_largest = max(sizes, key=sizes.__getitem__, default=None)
        for number, (index, size) in enumerate(sizes.items()):
            if size:
                share = self.fraction / (1 if self.donors is None else self._chance(shards[index]))
                part = Part(
                    True, number, share, size / self.total, self.fraction, int(index == first_largest)
                )
                validation.append(shards[index]._replace(part=part))
                train[index] = shards[index]._replace(part=part._replace(held=False))
        return Split(train, validation)

    @property
    def _draws(self) -> int:
        return min(_MOST_DONORS, max(_FEWEST_DONORS, _DONOR_BYTES >> self.largest.bit_length()))

    def _chance(self, shard: Shard) -> float:
        size = rough_size(shard, self.largest)
        return min(1.0, max(self._draws * size / self.total, self.fraction)) if size else 0.0


def _fraction(asked: float | None, largest: int, total: float) -> float:
    if asked is not None:
        return asked
    return min(VAL_FRACTION, VAL_MAX_BYTES / 2 ** largest.bit_length() / (total or 1))
