"""Packs whole conversations into rows.

Only their lengths are read, and those of all a source's files at once. So small files pack as well as large
ones, every epoch has the same rows, and the cache does not depend on the length of a row.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from hydratron.data.entry import Entry, Piece, Row
from hydratron.errors import UserError


def pack(lengths: np.ndarray, room: int) -> np.ndarray:
    """Each item's row. A row takes the longest item that still fits, until none does."""
    longest_last = np.argsort(lengths, kind="stable")
    sizes, firsts, left = (
        each.tolist() for each in np.unique(lengths[longest_last], return_index=True, return_counts=True)
    )
    rows, row = np.empty(len(lengths), np.int64), 0
    while sizes:
        free = room
        while (index := bisect_right(sizes, free) - 1) >= 0:
            free -= sizes[index]
            left[index] -= 1
            rows[longest_last[firsts[index] + left[index]]] = row
            if not left[index]:
                del sizes[index], firsts[index], left[index]
        row += 1
    return rows


class _Conversations(NamedTuple):
    """An array each."""

    files: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    prompts: np.ndarray  # tokens before the first reply


def _conversations(number: int, entry: Entry) -> np.ndarray:
    low, high = entry.span()
    starts = entry.starts[slice(*entry.starts.searchsorted([low, high]))]
    replies = entry.replies[::2]
    prompts = replies[replies.searchsorted(starts)] - starts
    return np.stack([np.full(len(starts), number), starts, np.diff(starts, append=high), prompts])


class Packing:
    """Rows of conversations, in the order of each one's first. It stands where other data has a `Window`."""

    borrowed = 0

    def __init__(self, entries: list[Entry], seq_len: int, too_long: str, label: str) -> None:
        self.entries = entries
        table = np.concatenate([_conversations(*each) for each in enumerate(entries)], axis=1)
        found = _Conversations(*table)
        if not len(found.lengths):
            raise UserError(
                f"{label} has no conversation. Add some, or set data.val_fraction=0 if all are held out."
            )
        long = found.lengths > seq_len
        keep = found.prompts < seq_len if too_long == "truncate" else ~long
        excess = self._excess(found, long, seq_len)
        if long.any() and (too_long == "error" or not keep.any()):
            raise UserError(
                f"{label}: {excess}. Raise data.seq_len (the longest has {found.lengths.max():,} tokens)"
                + (
                    ", or set data.too_long to drop or truncate."
                    if too_long == "error"
                    else ": none is left."
                )
            )
        self._kept = kept = _Conversations(*table[:, keep])
        np.minimum(kept.lengths, seq_len, out=kept.lengths)

        rows = pack(kept.lengths, seq_len)
        leaders = np.unique(rows, return_index=True)[1][rows]
        self._order = np.argsort(leaders, kind="stable")
        self._bounds = np.flatnonzero(np.diff(leaders[self._order], prepend=-1, append=-1))

        self.summary = (
            f"{label}: {len(rows):,} conversations in {len(self):,} rows of {seq_len} tokens, "
            f"{kept.lengths.sum() / (len(self) * seq_len):.1%} full"
        )
        if long.any():
            self.summary += (
                f"; {excess}: {(~keep).sum():,} dropped, {(long & keep).sum():,} truncated "
                f"(data.too_long={too_long}; data.seq_len={found.lengths.max()} would fit all)"
            )

    def _excess(self, found: _Conversations, long: np.ndarray, seq_len: int) -> str:
        first = int(long.argmax())
        entry = self.entries[found.files[first]]
        unit, number = entry.place(found.starts[first])
        return (
            f"{long.sum():,} of {len(long):,} conversations are longer than {seq_len} tokens, "
            f"the first at {entry.shard.label}, {unit} {number}"
        )

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> Row:
        members = self._order[self._bounds[number] : self._bounds[number + 1]]
        files, starts, lengths, _ = (column[members].tolist() for column in self._kept)
        return [
            Piece(self.entries[file], start, start + length)
            for file, start, length in zip(files, starts, lengths, strict=True)
        ]
