"""One source's endless order of rows, and a position in it.

Each epoch permutes the shards, takes them a window at a time, and permutes the rows within the window. That
needs no row counts in advance, so training starts once the first window is converted. The position is the
epoch, the window's first shard, the tokens borrowed from it, and the rows taken from it.
Conversations are packed all together, so their files make one window.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hydratron.data.cache.entry import Row
from hydratron.data.cache.storage import key_of
from hydratron.data.shard import Shard
from hydratron.data.source import Source
from hydratron.data.stream.changes import Consumed, Fingerprint
from hydratron.data.stream.window import Cutting, Rows
from hydratron.errors import UserError

_POSITION = ("epoch", "shard", "borrowed", "row")


def too_few_tokens(source: Source, seq_len: int) -> UserError:
    return UserError(
        f"{source.label} has too few training tokens for one row of {seq_len}. "
        "Add data, or lower data.seq_len."
    )


class Cursor:
    """A position in one source's order of rows."""

    def __init__(self, source: Source, cut: Cutting, seed: int, shuffle: bool) -> None:
        self.source, self._cut, self._seed, self._shuffle = source, cut, seed, shuffle
        self.epoch = self.shard = self.borrowed = self.row = 0
        self._window: Rows | None = None
        self._rows = np.arange(0)  # the order of the window's rows
        self._orders: dict[int, list[Shard]] = {}  # of the shards, by epoch
        self._reach = 0  # the shards before this place in the first epoch's order have been trained on
        self._fingerprint = Fingerprint(source)

    def take(self, count: int) -> list[Row]:
        return [window[number] for window, numbers in self._advance(count) for number in numbers.tolist()]

    def skip(self, count: int) -> None:
        for _ in self._advance(count):
            pass

    def wait_for_rows(self) -> None:
        next(self._advance(1))  # which counts a row as taken only when it is asked for more

    def _permutation(self, size: int, *place: int) -> np.ndarray:
        order = np.arange(size, dtype=np.uint32)
        if self._shuffle:
            key = bytes.fromhex(key_of(self._seed, self.source.name, place))
            # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
            np.random.RandomState(np.frombuffer(key, "<u4")).shuffle(order)
        return order

    def _order(self, epoch: int) -> list[Shard]:
        if epoch not in self._orders:
            shards = self.source.train
            self._orders = {kept: order for kept, order in self._orders.items() if kept == self.epoch}
            self._orders[epoch] = [shards[each] for each in self._permutation(len(shards), epoch).tolist()]
        return self._orders[epoch]

    def _open(self) -> Rows:
        if self._window is None:
            shards, size = self._order(self.epoch), self.source.window_size(self._cut)
            self._window = self.source.open_window(
                shards, self.shard, self.borrowed, self._cut, validation=False
            )
            self._rows = self._permutation(len(self._window), self.epoch, self.shard)
            # The next window, and the shard that it may borrow from.
            coming = shards[self.shard + size : self.shard + 2 * size + 1]
            self.source.prefetch(coming or self._order(self.epoch + 1)[: size + 1])
        return self._window

    def _advance(self, count: int) -> Iterator[tuple[Rows, np.ndarray]]:
        last_fruitful = self.epoch
        while count:
            window = self._open()
            numbers = self._rows[self.row : self.row + count]
            if len(numbers):
                last_fruitful = self.epoch
                yield window, numbers
            elif self.epoch > last_fruitful + 1:
                raise too_few_tokens(self.source, self._cut.seq_len)
            count -= len(numbers)
            self.row += len(numbers)
            self._reach = max(self._reach, window.reach)
            if self.row >= len(window):
                self.shard += self.source.window_size(self._cut)
                self._window, self.borrowed, self.row = None, window.borrowed, 0
                if self.shard >= len(self.source.train):
                    self.epoch, self.shard, self.borrowed = self.epoch + 1, 0, 0

    def _progress(self) -> Consumed:
        order = self._order(self.epoch)
        entries = self._open().entries if self.row or self.source.whole_records else []
        return Consumed(entries, order[self.shard :], order if self.epoch else order[: self._reach])

    def state_dict(self) -> dict[str, Any]:
        position = {name: getattr(self, name) for name in _POSITION} | {"reach": self._reach}
        return position | self._fingerprint.of_settings | self._fingerprint.of_content(self._progress())

    def load_state_dict(self, state: dict[str, Any], exact: bool) -> None:
        self._fingerprint.check_settings(state)
        self.epoch, self.shard, self.borrowed, self.row = (state[name] for name in _POSITION)
        self._window, self._reach = None, state["reach"]
        if self._reach is None:  # format 1
            self._reach = self._open().reach if self.row else self.shard + (self.borrowed > 0)
        self._fingerprint.check_content(state, self._progress(), exact)
