"""Cuts a few shards into rows. A row is only a reference to tokens: nothing is read until a rank needs it.

Shards that hold rows stand alone, and their last row may be short. Streams of tokens run on into each other.
A window finishes its last row with the head of the shards that follow it, and tells the next window how many
tokens it borrowed. So no token is dropped, and no window needs a shard that came before it.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hydratron.data.cache.entry import Entry, Piece, Row
from hydratron.data.formats import formats
from hydratron.data.shard import Shard
from hydratron.errors import UserError

if TYPE_CHECKING:
    from hydratron.data.source import Source


@dataclass(frozen=True)
class Cutting:
    """How tokens become rows."""

    seq_len: int
    own_length: bool  # seq_len came from the data, so a shard with other rows is a mistake
    window: int  # shards
    isolate: bool  # documents, as conversations always are
    positions: bool  # whether a row of any source may hold several that are isolated
    separator: int | None  # ends a document in the formats that do not say where one begins


class Rows(Protocol):
    """The rows that are shuffled together."""

    entries: list[Entry]
    borrowed: int  # tokens, from the shards that follow
    reach: int  # the shards before this one have given rows or tokens

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


class Window:
    """The rows of a few shards."""

    def __init__(
        self, source: "Source", shards: list[Shard], first: int, borrowed: int, cut: Cutting, keep_tail: bool
    ) -> None:
        """The rows that begin in `shards[first : first + cut.window]`, less `borrowed` tokens at the head."""
        self._seq_len = cut.seq_len
        self._runs: list[Row] = []  # each is one piece of many rows, or one row
        self._firsts = [0]  # the number of each run's first row, then the number of rows
        self._partial: Row = []
        self._missing = 0  # from the partial row
        end = min(first + cut.window, len(shards))
        source.prefetch(shards[first:end])
        self.entries = [source.entry(shard) for shard in shards[first:end]]
        for entry in self.entries:
            check_length(entry, cut)
            for start, stop in entry.spans():
                if entry.row_length:
                    self._add([Piece(entry, start, stop)], -((start - stop) // cut.seq_len))
                else:
                    taken = min(borrowed, stop - start)
                    borrowed -= taken
                    self._add_stream(entry, start + taken, stop)
        self.borrowed = borrowed  # from the shards that follow, by this window or an earlier one
        while self._partial and end < len(shards):
            shard, end = shards[end], end + 1
            if formats()[shard.format].shape != "rows" and not (entry := source.entry(shard)).row_length:
                self.borrowed += sum(self._extend(entry, *span) for span in entry.spans())
        self.reach = end
        if self._partial and keep_tail:
            self._add(self._partial, 1)

    def _add(self, run: Row, rows: int) -> None:
        if rows:
            self._runs.append(run)
            self._firsts.append(self._firsts[-1] + rows)

    def _extend(self, entry: Entry, start: int, stop: int) -> int:
        """Go on with the partial row. Returns the number of tokens taken."""
        if taken := min(self._missing, stop - start):
            self._partial.append(Piece(entry, start, start + taken))
            self._missing -= taken
            if not self._missing:
                self._add(self._partial, 1)
                self._partial = []
        return taken

    def _add_stream(self, entry: Entry, start: int, stop: int) -> None:
        start += self._extend(entry, start, stop)
        rows, rest = divmod(stop - start, self._seq_len)
        self._add([Piece(entry, start, stop - rest)], rows)
        if rest:
            self._partial, self._missing = [Piece(entry, stop - rest, stop)], self._seq_len - rest

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> Row:
        index = bisect_right(self._firsts, number) - 1
        run = self._runs[index]
        if len(run) > 1:
            return run
        entry, start, stop = run[0]
        start += (number - self._firsts[index]) * self._seq_len
        return [Piece(entry, start, min(stop, start + self._seq_len))]


def check_length(entry: Entry, cut: Cutting) -> None:
    if cut.own_length and entry.row_length not in (None, cut.seq_len):
        raise UserError(
            f"{entry.shard.label}, row 0: it has {entry.row_length} tokens, but the corpus's rows have "
            f"{cut.seq_len}. Pack all shards alike, or set data.seq_len to have them cut to one length."
        )
