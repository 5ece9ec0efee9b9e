"""A cache entry: one shard's tokens in a form that is memory-mapped, so that a rank reads only its own rows.

An entry is one file: arrays back to back, then a JSON footer that says where they lie, then the footer's
length. The arrays are `tokens`, and for each document its first token (`starts`) and its place in the source
(`numbers`). Conversations also have `replies`: the start and stop of each run of supervised tokens, in turn,
and `sequels`: the starts of those that come from the same record as the one before.
Tokens that a local source already holds back to back stay there and are not copied.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hydratron.data.cache.storage import atomic_write
from hydratron.data.formats import Chunk, Job, formats
from hydratron.data.retrying import is_local_trouble
from hydratron.data.shard import Shard
from hydratron.errors import UserError

VERSION = 2
_FILE = "entry"
_SMALL = 1 << 16  # bytes. A map holds a file descriptor, and one batch can span thousands of tiny files.


@dataclass(frozen=True, eq=False)
class Entry:
    """One shard's tokens and documents, memory-mapped."""

    shard: Shard
    tokens: np.ndarray
    starts: np.ndarray
    numbers: np.ndarray
    replies: np.ndarray
    row_length: int | None
    low: int  # the smallest id
    high: int
    digest: str  # of the tokens and replies
    sequels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def has_replies(self) -> bool:
        return len(self.replies) > 0

    @property
    def record_starts(self) -> np.ndarray:
        return np.setdiff1d(self.starts, self.sequels, assume_unique=True)

    def place(self, token: int) -> tuple[str, int]:
        """Where a token lies in the source, such as ("row", 7) or ("line", 12)."""
        if self.row_length:
            return "row", token // self.row_length
        document = int(np.searchsorted(self.starts, token, "right")) - 1
        unit = formats()[self.shard.format].unit(self.shard) if document >= 0 else "token"
        return unit, token if unit == "token" else int(self.numbers[document])

    def check_ids(self, vocab_size: int) -> None:
        if self.low >= 0 and self.high < vocab_size:
            return
        for start in range(0, len(self.tokens), 1 << 22):
            block = self.tokens[start : start + (1 << 22)]
            if (wrong := np.flatnonzero((block < 0) | (block >= vocab_size))).size:
                unit, number = self.place(start + int(wrong[0]))
                found = f"{self.shard.label}, {unit} {number}: token id {block[wrong[0]]}"
                if block[wrong[0]] < 0:
                    raise UserError(
                        f"{found} is negative. Write it again, in a type wide enough for its ids."
                    )
                raise UserError(
                    f"{found} is outside the vocabulary of {vocab_size} (the file's ids reach {self.high}). "
                    "Use the tokenizer that the data was made with, or raise model.vocab_size."
                )

    def spans(self) -> list[tuple[int, int]]:
        """The stretches of tokens that `shard.part` stands for."""
        return [(0, len(self.tokens))] if self.shard.part is None else self.shard.part.spans(self)


class Piece(NamedTuple):
    """Consecutive tokens of an entry."""

    entry: Entry
    start: int
    stop: int

    def in_reply(self) -> np.ndarray:
        """For each token of a conversation, whether it is supervised."""
        return self.entry.replies.searchsorted(np.arange(self.start, self.stop), "right") % 2 == 1


Row = list[Piece]  # shorter than seq_len in all, it is filled up with padding


def write_entry(job: Job, chunks: Iterable[Chunk]) -> None:
    size, low, high, digest = 0, 0, 0, xxhash.xxh3_64()
    dtype, row_length, source_offset = "<u2", None, None
    documents: dict[str, list[np.ndarray]] = {"starts": [], "numbers": [], "replies": [], "sequels": []}
    with atomic_write(job.folder / _FILE) as file:
        for chunk in chunks:
            if size == 0:
                dtype, row_length = chunk.tokens.dtype.str, chunk.row_length
                source_offset = chunk.offset if job.shard.plain else None
            if source_offset is None:
                file.write(chunk.tokens.data)
            digest.update(chunk.tokens.data)
            low, high = (
                min(low, int(chunk.tokens.min(initial=0))),
                max(high, int(chunk.tokens.max(initial=0))),
            )
            documents["starts"].append(np.asarray(chunk.starts, "<i8") + size)
            documents["numbers"].append(np.asarray(chunk.numbers, "<i8"))
            documents["replies"].append(np.asarray(chunk.replies, "<i8") + size)
            documents["sequels"].append(np.asarray(chunk.sequels, "<i8") + size)
            digest.update(documents["replies"][-1].data)
            size += len(chunk.tokens)
        arrays = {"tokens": (dtype, source_offset or 0, size)}
        file.write(bytes(-file.tell() % 8))
        for name, parts in documents.items():
            arrays[name] = ("<i8", file.tell(), sum(map(len, parts)))
            file.writelines(part.data for part in parts)
        facts = {"row_length": row_length, "low": low, "high": high, "digest": digest.hexdigest()}
        footer = {
            "version": VERSION,
            "in_source": source_offset is not None,
            "arrays": arrays,
            "facts": facts,
        }
        length = file.write(json.dumps(footer).encode())
        file.write(length.to_bytes(8, "little"))


def read_footer(job: Job) -> dict[str, Any] | None:
    """None if the entry is missing or was cut off, so that it is made again."""
    try:
        with (job.folder / _FILE).open("rb") as file:
            file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(), "little")
            file.seek(-8 - length, os.SEEK_END)
            footer = json.loads(file.read(length))
    except (OSError, ValueError, OverflowError) as error:
        if is_local_trouble(error):
            raise
        return None
    return footer if isinstance(footer, dict) and footer.get("version") == VERSION else None


def _bytes_of(path: Path) -> np.ndarray:
    if path.stat().st_size <= _SMALL:
        return np.fromfile(path, np.uint8)
    return np.memmap(path, np.uint8, "r").view(np.ndarray)  # slices of a memmap are slow


def read_entry(job: Job) -> Entry | None:
    if (footer := read_footer(job)) is None:
        return None
    files = dict.fromkeys(footer["arrays"], _bytes_of(job.folder / _FILE))
    if footer["in_source"]:
        job.shard.check_unchanged()
        files["tokens"] = _bytes_of(Path(job.shard.url))
    arrays: dict[str, Any] = {
        name: np.frombuffer(files[name], dtype, size, offset)
        for name, (dtype, offset, size) in footer["arrays"].items()
    }
    return Entry(job.shard, **arrays, **footer["facts"])
