"""What `hydratron prepare` and `hydratron batch` do."""

from concurrent.futures import as_completed
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hydratron.data.cache import cores
from hydratron.data.corpus import Corpus
from hydratron.data.entry import read_footer
from hydratron.data.stream import Stream
from hydratron.data.window import Piece, check_length

_MAX_WORKERS = 16  # by default; the tokenizer has threads of its own


class Prepared(NamedTuple):
    shards: int
    converted: int  # the others were in the cache already
    tokens: int


def prepare(corpus: Corpus) -> Prepared:
    """Convert and check every shard, in parallel. After an interruption it goes on with the rest."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    cache = corpus.cache
    cache.workers = corpus.cfg.workers or min(cores(), _MAX_WORKERS)
    jobs = {
        (job := source.job(shard)).folder: (source, job)
        for source in corpus.sources
        for shard in source.validation + source.train
    }
    converted, tokens = sum(read_footer(job) is None for _, job in jobs.values()), 0
    futures = {cache.request(job): (source, job) for source, job in jobs.values()}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        for future in progress.track(as_completed(futures), len(futures), description="Preparing shards"):
            future.result()
            source, job = futures[future]
            entry = source.entry(job.shard)
            check_length(entry, corpus.cut)
            tokens += len(entry.tokens)
    return Prepared(len(jobs), converted, tokens)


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


@dataclass(frozen=True)
class Sample:
    index: int  # in the global batch
    source: str
    origins: list[Origin]
    tokens: list[int]  # without padding
    text: str | None


def _origin(piece: Piece) -> Origin:
    entry, start, stop = piece
    (unit, first), (_, last) = entry.place(start), entry.place(stop - 1)
    return Origin(entry.shard.label, unit, first, last, range(start, stop))


def describe(stream: Stream, tokenizer: Any = None) -> list[Sample]:
    """Consume the stream's next global batch, and return all its samples, whatever the stream's rank."""
    samples = []
    for index, (source, row) in enumerate(stream.next_rows(range(stream.global_batch))):
        tokens = np.concatenate([entry.tokens[start:stop] for entry, start, stop in row], dtype=int).tolist()
        text = None if tokenizer is None else tokenizer.decode(tokens)
        samples.append(Sample(index, source, [_origin(piece) for piece in row], tokens, text))
    return samples
