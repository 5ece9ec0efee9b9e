"""File formats. Each public module here defines `FORMAT`, and is found by being here.

A reader runs in a worker process. It turns one file into chunks of tokens and raises `UserError` for bad
input. Downloading, decompression, range checks, caching, shuffling and resuming are done for it.
"""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from hydratron.data.shard import Shard, split_suffix

if TYPE_CHECKING:
    from hydratron.config.plugin import Plugin


class Reader(NamedTuple):
    """The user's own function from an open file to its records."""

    plugin: "Plugin"
    digest: str | None  # of its source, so that editing it converts the files again

    def records(self, file: IO[bytes]) -> Iterator[tuple[int, Any]]:
        return enumerate(self.plugin.as_function("file")(file))


@dataclass(frozen=True)
class Job:
    """All that decides a shard's tokens, and where they go."""

    shard: Shard
    folder: Path  # of the cache entry
    field: str | None = None
    tokenizer: Path | None = None  # for `encoder.load_encoder`
    ignore_keys: tuple[str, ...] = ()
    legacy: bool = False  # read as release 0.1 did
    reader: Reader | None = None


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of a shard. All chunks of a shard have one dtype and one `row_length`."""

    tokens: np.ndarray  # flat, without padding
    row_length: int | None = None  # None: a stream, whose rows may run on into the next shard
    starts: Sequence[int] | np.ndarray = ()  # where in this chunk a document begins
    numbers: Sequence[int] | np.ndarray = ()  # each of those documents' place in the file, in `Format.unit`
    replies: Sequence[int] = ()  # conversations: where in this chunk each reply starts and stops, in turn
    sequels: Sequence[int] = ()  # conversations: the `starts` in the same record as the one before
    offset: int | None = None  # the byte at which the file holds these very tokens, which saves a copy


@dataclass(frozen=True)
class Format:
    """How one kind of file is read."""

    read: Callable[[IO[bytes], Job], Iterator[Chunk]]
    suffixes: Mapping[str, tuple[str, ...]]  # by data.kind
    shape: Literal["rows", "stream", "either", "conversations"]
    unit: Callable[[Shard], str] = lambda shard: "document"  # what `Chunk.numbers` counts
    tokenized: bool = True  # False: the reader needs `Job.tokenizer`
    documents: bool = False  # whether its chunks say where documents begin
    companion_suffix: str | None = None  # of a second file beside each shard
    version: int = 1  # raise it when the same file would give other tokens


# The format that takes the records of a user's reader, by data.kind.
READER_FORMATS = {"text": "text", "chat": "chat", "tokens": "documents"}


@cache
def formats() -> dict[str, Format]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name: import_module(f"{__name__}.{name}").FORMAT for name in names}


@cache
def suffixes(kind: str) -> dict[str, str]:
    """The format for each file suffix that a kind of data reads."""
    return {suffix: name for name, format in formats().items() for suffix in format.suffixes.get(kind, ())}


def format_of(kind: str, name: str) -> str | None:
    return suffixes(kind).get(split_suffix(name)[0])


def mapped_chunks(
    file: IO[bytes], dtype: np.dtype, offset: int, size: int, row_length: int | None = None
) -> Iterator[Chunk]:
    """Chunks for a file that holds `size` tokens back to back from byte `offset` on."""
    step = 1 << 22
    file.seek(offset)
    for start in range(0, size, step):
        tokens = np.frombuffer(file.read(min(step, size - start) * dtype.itemsize), dtype)
        yield Chunk(tokens, row_length, offset=offset + start * dtype.itemsize)
