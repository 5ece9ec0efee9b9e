"""The training stream: one global order of rows, of which each rank takes its slice of every batch.

Every rank moves through the whole order, so all have the same state and none needs to talk to another.

In a blend, a source's n-th row falls due at time (n + 1/2) / weight, and rows come in order of that time. So
every stretch of the stream has close to the wanted shares, whatever the batch size.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np

from hydratron.config.data import MAIN_SOURCE
from hydratron.data.cache.entry import Row
from hydratron.data.legacy import migrated
from hydratron.data.source import Source
from hydratron.data.stream.batch import Batch, make_batch, rank_slice
from hydratron.data.stream.changes import RESUME_FIX
from hydratron.data.stream.cursor import Cursor
from hydratron.data.stream.window import Cutting
from hydratron.errors import UserError

STATE_VERSION = 2
Position = dict[str, Any]  # what `Stream.state_dict` gives


def check_version(position: Position) -> Position:
    if position.get("version") not in (1, STATE_VERSION):
        raise UserError(
            f"The saved data position has format version {position.get('version')}, not {STATE_VERSION}. "
            "Continue with the release of Hydratron that wrote it."
        )
    return position


class Stream:
    """An endless iterator of `Batch`. Make one with `Corpus.stream`."""

    def __init__(
        self,
        sources: list[Source],
        sources_for: Callable[[Position], list[Source]],
        paused: list[str],
        cut: Cutting,
        *,
        seed: int,
        shuffle: bool,
        global_batch: int,
        rank: int,
        world_size: int,
    ) -> None:
        self.global_batch, self.seq_len = global_batch, cut.seq_len
        self._cut = cut
        self._places = rank_slice(global_batch, rank, world_size)
        self._sources, self._sources_for = sources, sources_for  # the corpus's own list
        self._new_cursor = lambda source: Cursor(source, cut, seed, shuffle)
        self._cursors = {source.name: self._new_cursor(source) for source in sources}
        self._settings = {
            "seed": seed if shuffle else None,
            "data.shuffle": shuffle,
            "data.seq_len": cut.seq_len,
            "data.window": cut.window,
            "data.isolate_documents": cut.isolate,
        }
        self._weights = {source.name: source.cfg.weight for source in sources}
        self._drawn = np.zeros(len(sources), np.int64)  # rows of each source since the weights last changed
        self._paused: dict[str, Any] = dict.fromkeys(paused)  # the states of sources with weight 0
        self._before = self._cursors, self._drawn

    @property
    def epoch(self) -> int:
        """Completed passes over the corpus; in a blend, over the source that is furthest behind."""
        return min(cursor.epoch for cursor in self._cursors.values())

    def wait_for_rows(self) -> None:
        """Convert and check the shards that come next."""
        for cursor in self._cursors.values():
            cursor.wait_for_rows()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        """After an error the stream is where it was, so its state can still be saved."""
        self._before = {name: copy(cursor) for name, cursor in self._cursors.items()}, self._drawn.copy()
        try:
            return make_batch([row for _, row in self.next_rows(self._places)], self._places, self._cut)
        except Exception:
            self.put_back()
            raise

    def put_back(self) -> None:
        """Undo the last `next`."""
        self._cursors, self._drawn = self._before

    def next_rows(self, places: range) -> list[tuple[str, Row]]:
        """Move on by one global batch. Returns the source and the row at each of `places` in it."""
        turns = self._turns(self.global_batch)
        before, mine, after = turns[: places.start], turns[places.start : places.stop], turns[places.stop :]
        taken = []
        for number, cursor in enumerate(self._cursors.values()):
            cursor.skip(before.count(number))
            taken.append(iter(cursor.take(mine.count(number))))
            cursor.skip(after.count(number))
        names = list(self._cursors)
        return [(names[number], next(taken[number])) for number in mine]

    def skip(self, batches: int) -> None:
        """Move on without reading tokens. Shards on the way are converted if they are not in the cache."""
        if batches < 0:
            raise ValueError("A stream cannot skip backwards. Load an earlier state.")
        rows, step = batches * self.global_batch, 1 << 18
        for done in range(0, rows, step):
            turns = self._turns(min(step, rows - done))
            for number, cursor in enumerate(self._cursors.values()):
                cursor.skip(turns.count(number))

    def _turns(self, count: int) -> list[int]:
        """Which source gives each of the next rows."""
        if len(self._weights) == 1:
            self._drawn += count
            return [0] * count
        due = (self._drawn[:, None] + np.arange(count) + 0.5) / np.array([*self._weights.values()])[:, None]
        turns = np.argsort(due, axis=None, kind="stable")[:count] // count
        self._drawn += np.bincount(turns, minlength=len(self._weights))
        return turns.tolist()

    def state_dict(self) -> Position:
        """What has been consumed. It is small, fit for JSON, and the same on every rank."""
        sources = {name: cursor.state_dict() for name, cursor in self._cursors.items()}
        return {
            "version": STATE_VERSION,
            "settings": dict(self._settings),
            "weights": dict(self._weights),
            "drawn": self._drawn.tolist(),
            "sources": sources | {name: deepcopy(state) for name, state in self._paused.items() if state},
        }

    def load_state_dict(self, state: Position, exact: bool = False) -> None:
        """Continue from a state of any world size and batch size. A refused state changes nothing.

        Files that have not been trained on may have changed, unless `exact` is set.
        """
        check_version(state)
        for name, now in reversed(self._settings.items()):  # the seed last, as data.shuffle can hide it
            if (saved := state["settings"][name]) != now:
                raise UserError(
                    f"{name} was {saved} and is {now}, which changes the rows or their order. {RESUME_FIX}"
                )
        sources, paused = self._sources_for(state), dict.fromkeys(self._paused)
        cursors = {source.name: self._new_cursor(source) for source in sources}
        for name, saved in state["sources"].items():
            if name in cursors:
                cursors[name].load_state_dict(migrated(saved), exact)
            elif name in paused:
                paused[name] = deepcopy(saved)
            elif name == MAIN_SOURCE:
                raise UserError(
                    f"This run was not a blend. To go on as one, name its corpus data.sources.{name}."
                )
            else:
                raise UserError(f"data.sources.{name} is gone. Keep it in the blend; weight=0 stops its use.")
        self._sources[:], self._cursors, self._paused = sources, cursors, paused
        same_blend = state["weights"] == self._weights
        self._drawn = np.array(state["drawn"] if same_blend else [0] * len(cursors), np.int64)
