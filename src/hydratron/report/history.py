"""Read metrics.jsonl in one pass, holding one block of rows at a time.

The file is cut into about `BLOCKS` blocks. A curve keeps each block's lowest and highest point, so no spike
is lost. Times keep each block's mean, so stacked phases still add up. Totals count every row.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hydratron.errors import UserError
from hydratron.report.views import VIEWS, is_built_in

BLOCKS = 400
SLOWEST = "slowest_rank/forward"
CURVES = [(view.x, view.keys[0]) for view in VIEWS if view.kind == "curve"]
TIMES = [key for view in VIEWS if view.kind in ("stack", "spread") for key in view.keys]
TIMES += ["time/step", "time/other/pipeline", "time/other/callbacks", "time_max/data"]
KEYS = list(dict.fromkeys(["step", *itertools.chain(*CURVES), *TIMES, SLOWEST, "train/skipped"]))
_TIMES = [KEYS.index(key) for key in TIMES]


@functools.cache
def _decoder(own_keys: tuple[str, ...]) -> Any:
    """Decoding into a struct skips the keys that no view needs, which is most of the speed."""
    names = {key.replace("/", "_"): key for key in KEYS} | {f"own{n}": key for n, key in enumerate(own_keys)}
    fields: Any = [("step", int), *((name, float | None, np.nan) for name in list(names)[1:])]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False))


Points = list[tuple[float, float]]


@dataclass
class History:
    """What is kept of a run's rows."""

    own_keys: tuple[str, ...] = ()  # the metrics that the user's code or an auxiliary loss added
    curves: dict[tuple[str, str], Points] = field(default_factory=lambda: defaultdict(list))  # by x and y key
    means: dict[str, Points] = field(default_factory=lambda: defaultdict(list))  # seconds per step, by step
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # over the whole run
    last: dict[str, float] = field(default_factory=dict)  # each key's last finite value
    slowest: Counter[int] = field(default_factory=Counter)  # the rows in which each rank computed longest
    nonfinite: list[int] = field(default_factory=list)  # the first step of each block with such a loss

    def add(self, rows: list[Any]) -> None:
        keys = [*KEYS, *self.own_keys]
        cells = itertools.chain.from_iterable(map(msgspec.structs.astuple, rows))
        table = np.fromiter(cells, float, len(rows) * len(keys)).reshape(len(rows), -1)  # null becomes NaN
        known = np.isfinite(table)
        self._add_extremes(table, known, keys)
        self._add_times(table, known)
        newest = table[len(table) - 1 - known[::-1].argmax(0), range(len(keys))]
        self.last |= itertools.compress(zip(keys, newest.tolist(), strict=True), known.any(0))
        ranks = KEYS.index(SLOWEST)
        self.slowest.update(table[known[:, ranks], ranks].astype(int).tolist())
        if broken := [row.step for row in rows if None in (row.train_loss, row.val_loss)]:
            self.nonfinite.append(broken[0])
            self._forget_diverged(rows)

    def _forget_diverged(self, rows: list[Any]) -> None:
        """A run whose loss ended up not finite must not be ranked by an earlier one."""
        for name in ("train_loss", "val_loss"):
            losses = [getattr(row, name) for row in rows]
            if [loss for loss in losses if loss is None or np.isfinite(loss)][-1:] == [None]:
                self.last.pop(name.replace("_", "/"), None)

    def _add_extremes(self, table: np.ndarray, known: np.ndarray, keys: list[str]) -> None:
        curves = [*CURVES, *(("step", key) for key in self.own_keys)]
        x, y = ([keys.index(key) for key in axis] for axis in zip(*curves, strict=True))
        xs, ys, valid = table[:, x], table[:, y], known[:, x] & known[:, y]
        lowest, highest = np.where(valid, ys, np.inf).argmin(0), np.where(valid, ys, -np.inf).argmax(0)
        first, last = valid.argmax(0), len(table) - 1 - valid[::-1].argmax(0)
        for column in np.flatnonzero(valid.any(0)):
            points = self.curves[curves[column]]
            # A curve ends with its newest point, which the next block takes away again.
            ends = [last[column]] if points else [first[column], last[column]]
            del points[-1:]
            kept = sorted({lowest[column], highest[column], *ends[:-1]})
            points += [(xs.item(row, column), ys.item(row, column)) for row in (*kept, ends[-1])]

    def _add_times(self, table: np.ndarray, known: np.ndarray) -> None:
        """A row holds the mean of the steps since the row before it."""
        steps = np.diff(table[:, 0], prepend=self.last.get("step", 0)).clip(min=1)
        timed = known[:, _TIMES]
        totals, counts = steps @ np.where(timed, table[:, _TIMES], 0), steps @ timed
        for key, total, count in zip(TIMES, totals.tolist(), counts.tolist(), strict=True):
            if count:
                self.seconds[key] += total
                self.means[key].append((table.item(-1, 0), total / count))


def read_history(path: Path, has_own_keys: bool = False) -> History:
    """Finding the keys beyond the built-in ones takes another pass."""
    history, lines = History(_own_keys(path) if has_own_keys and path.exists() else ()), 0
    for block in _blocks(path) if path.exists() else ():
        try:
            rows = _decoder(history.own_keys).decode_lines(block)
        except msgspec.DecodeError as error:
            raise UserError(_damage(path, block, lines, error)) from None
        if rows:
            history.add(rows)
        lines += len(rows)
    history.curves = {keys: list(dict.fromkeys(points)) for keys, points in history.curves.items()}
    history.means, history.seconds = dict(history.means), dict(history.seconds)
    return history


def _own_keys(path: Path) -> tuple[str, ...]:
    keys: set[str] = set()
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
    for block in _blocks(path):
        with suppress(msgspec.DecodeError):  # the next pass names the line
            keys.update(*decoder.decode_lines(block))
    return tuple(sorted(key for key in keys if not is_built_in(key)))


def _blocks(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size // BLOCKS
    with path.open("rb") as file:
        while block := file.read(size) + file.readline():
            if not block.endswith(b"\n"):  # the run is writing this line, or was killed while it did
                yield block[: block.rfind(b"\n") + 1]
                return
            yield block


def _damage(path: Path, block: bytes, lines_before: int, error: Exception) -> str:
    for number, line in enumerate(block.splitlines(), lines_before + 1):
        try:
            _decoder(()).decode_lines(line)
        except msgspec.DecodeError as cause:
            return f"line {number} of {path} is not a row of metrics ({cause}); delete that line"
    return f"{path} is damaged after line {lines_before}: {error}"
