"""Packs whole conversations into rows.

Only their lengths are read, and those of all a source's files at once. So small files pack as well as large
ones, every epoch has the same rows, and the cache does not depend on the length of a row.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from hydratron.data.cache.entry import Entry, Piece, Row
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
    sequels: np.ndarray  # 1 where it comes from the same record as the one before


def _conversations(number: int, entry: Entry) -> np.ndarray:
    used = np.ravel(entry.spans()).searchsorted(entry.starts, "right") % 2 == 1
    starts, lengths = entry.starts[used], np.diff(entry.starts, append=len(entry.tokens))[used]
    replies = entry.replies[::2]
    prompts = replies[replies.searchsorted(starts)] - starts
    return np.stack([np.full(len(starts), number), starts, lengths, prompts, np.isin(starts, entry.sequels)])


def _table(entries: list[Entry]) -> np.ndarray:
    return np.concatenate([_conversations(*each) for each in enumerate(entries)], axis=1)


def _excess(entries: list[Entry], found: _Conversations, seq_len: int) -> str:
    long, records = found.lengths > seq_len, np.cumsum(found.sequels == 0)
    entry = entries[found.files[long.argmax()]]
    unit, number = entry.place(found.starts[long.argmax()])
    return (
        f"{len(np.unique(records[long])):,} of {records[-1]:,} conversations are longer than "
        f"{seq_len} tokens, the first at {entry.shard.label}, {unit} {number}"
    )


def check_all_fit(entries: list[Entry], seq_len: int, label: str) -> None:
    found = _Conversations(*_table(entries))
    if (longest := found.lengths.max(initial=0)) > seq_len:
        raise UserError(
            f"{label}: {_excess(entries, found, seq_len)}. data.seq_len={longest} fits all of them. "
            "To go without, set data.too_long to drop or truncate."
        )


class Packing:
    """Rows of conversations, in the order of each one's first. It stands where other data has a `Window`."""

    borrowed = 0

    def __init__(self, entries: list[Entry], seq_len: int, too_long: str, label: str) -> None:
        self.entries, self.reach = entries, len(entries)
        found = _Conversations(*(table := _table(entries)))
        if not len(found.lengths):
            raise UserError(
                f"{label} has no conversation. Add some, or set data.val_fraction=0 if all are held out."
            )
        long = found.lengths > seq_len
        keep = found.prompts < seq_len if too_long == "truncate" else ~long
        excess = _excess(entries, found, seq_len)
        if not keep.any():
            raise UserError(f"{label}: {excess}. Raise data.seq_len to {found.lengths.max()}: none is left.")
        self._kept = kept = _Conversations(*table[:, keep])
        np.minimum(kept.lengths, seq_len, out=kept.lengths)

        rows = pack(kept.lengths, seq_len)
        leaders = np.unique(rows, return_index=True)[1][rows]
        self._order = np.argsort(leaders, kind="stable")
        self._bounds = np.flatnonzero(np.diff(leaders[self._order], prepend=-1, append=-1))

        records = len(np.unique(np.cumsum(found.sequels == 0)[keep]))
        apart = f" (as {len(rows):,} texts, since the template rewrites earlier turns)" * (
            len(rows) > records
        )
        self.summary = (
            f"{label}: {records:,} conversations{apart} in {len(self):,} rows of {seq_len} tokens, "
            f"{kept.lengths.sum() / (len(self) * seq_len):.1%} full"
        )
        if long.any():
            self.summary += (
                f"; {excess}: {(~keep).sum():,} dropped, {(long & keep).sum():,} truncated "
                f"(data.too_long={too_long}; data.seq_len={found.lengths.max()} would fit all)"
            )

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> Row:
        members = self._order[self._bounds[number] : self._bounds[number + 1]]
        files, starts, lengths = (column[members].tolist() for column in self._kept[:3])
        return [
            Piece(self.entries[file], start, start + length)
            for file, start, length in zip(files, starts, lengths, strict=True)
        ]
