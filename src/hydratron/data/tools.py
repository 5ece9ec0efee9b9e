"""What `hydratron prepare` and `hydratron batch` do."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from hydratron.data.cache.entry import Piece
from hydratron.data.corpus import Corpus
from hydratron.data.stream.blend import Stream
from hydratron.data.stream.window import check_length


class Prepared(NamedTuple):
    """What `prepare` found."""

    shards: int
    converted: int  # the others were in the cache already
    tokens: int


def prepare(corpus: Corpus) -> Prepared:
    """Convert and check every shard, in parallel. After an interruption it goes on with the rest."""
    sizes, converted = {}, 0
    for source in corpus.sources:
        shards = source.validation + source.train
        converted += source.convert(shards)
        for shard in shards:
            check_length(entry := source.entry(shard), corpus.cut)
            sizes[source.job(shard).folder] = len(entry.tokens)
        source.prepare_rows(corpus.cut)
    next(corpus.validation(1), None)  # logs what was held out
    return Prepared(len(sizes), converted, sum(sizes.values()))


class Origin(NamedTuple):
    """Where consecutive tokens of a sample come from."""

    file: str
    unit: str  # "line" counts from 1; "row", "document" and "token" count from 0
    first: int
    last: int
    tokens: range  # among the file's tokens

    def __str__(self) -> str:
        one = self.first == self.last
        place = f"{self.unit} {self.first}" if one else f"{self.unit}s {self.first}-{self.last}"
        span = "" if self.unit == "token" else f" (tokens {self.tokens[0]}-{self.tokens[-1]})"
        return f"{self.file}, {place}{span}"


class Stretch(NamedTuple):
    """Consecutive tokens of a conversation that are all supervised, or all not."""

    supervised: bool
    tokens: list[int]


@dataclass(frozen=True)
class Sample:
    """One row of a batch, and where it came from."""

    index: int  # in the global batch
    source: str
    origins: list[Origin]
    tokens: list[int]  # without padding
    text: str | None
    conversations: list[list[Stretch]]  # one for each origin; none if the source is not chat


def _origin(piece: Piece) -> Origin:
    entry, start, stop = piece
    (unit, first), (_, last) = entry.place(start), entry.place(stop - 1)
    return Origin(entry.shard.label, unit, first, last, range(start, stop))


def _stretches(piece: Piece) -> list[Stretch]:
    pairs = zip(piece.in_reply().tolist(), piece.entry.tokens[piece.start : piece.stop].tolist(), strict=True)
    return [
        Stretch(supervised, [token for _, token in run]) for supervised, run in groupby(pairs, itemgetter(0))
    ]


def describe(stream: Stream, tokenizer: Any = None) -> list[Sample]:
    """Consume the stream's next global batch, and return all its samples, whatever the stream's rank."""
    samples = []
    for index, (source, row) in enumerate(stream.next_rows(range(stream.global_batch))):
        tokens = np.concatenate([entry.tokens[start:stop] for entry, start, stop in row], dtype=int).tolist()
        text = None if tokenizer is None else tokenizer.decode(tokens)
        chats = [_stretches(piece) for piece in row if piece.entry.has_replies]
        samples.append(Sample(index, source, [_origin(piece) for piece in row], tokens, text, chats))
    return samples
