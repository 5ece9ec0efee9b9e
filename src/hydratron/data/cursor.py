"""One source's endless order of rows, and a position in it.

Each epoch permutes the shards, takes them a window at a time, and permutes the rows within the window. That
needs no row counts in advance, so training starts once the first window is converted. The position is the
epoch, the window's first shard, the tokens borrowed from it, and the rows taken from it.
Conversations are packed all together, so their files make one window.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from hydratron.data.entry import Row
from hydratron.data.fingerprint import culprit, probe, relative_names, seal
from hydratron.data.packing import Packing
from hydratron.data.shard import Shard
from hydratron.data.source import Source
from hydratron.data.storage import key_of
from hydratron.data.window import Cutting, Window, open_window
from hydratron.errors import UserError

_POSITION = ("epoch", "shard", "borrowed", "row")
_PROBED = 32  # how many of the coming shards a state takes samples of
RESUME_FIX = "Restore that to continue this run, or start a new one in another run_dir."


def too_few_tokens(source: Source, seq_len: int) -> UserError:
    return UserError(
        f"{source.label} has too few training tokens for one row of {seq_len}. "
        "Add data, or lower data.seq_len."
    )


class Cursor:
    def __init__(self, source: Source, cut: Cutting, seed: int, shuffle: bool) -> None:
        self.source, self._cut, self._seed, self._shuffle = source, cut, seed, shuffle
        self.epoch = self.shard = self.borrowed = self.row = 0
        self._window: Window | Packing | None = None
        self._rows = np.arange(0)  # the order of the window's rows
        self._orders: dict[int, list[Shard]] = {}  # of the shards, by epoch
        self._probes: dict[str, str] = {}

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

    def _open(self) -> Window | Packing:
        if self._window is None:
            shards, size = self._order(self.epoch), self._cut.window_of(self.source)
            self._window = open_window(
                self.source, shards, self.shard, self.borrowed, self._cut, validation=False
            )
            self._rows = self._permutation(len(self._window), self.epoch, self.shard)
            # The next window, and the shard that it may borrow from.
            coming = shards[self.shard + size : self.shard + 2 * size + 1]
            self.source.prefetch(coming or self._order(self.epoch + 1)[: size + 1])
        return self._window

    def _advance(self, count: int) -> Iterator[tuple[Window | Packing, np.ndarray]]:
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
            if self.row >= len(window):
                self.shard += self._cut.window_of(self.source)
                self._window, self.borrowed, self.row = None, window.borrowed, 0
                if self.shard >= len(self.source.train):
                    self.epoch, self.shard, self.borrowed = self.epoch + 1, 0, 0

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each shard's name in the state, by its URL."""
        shards = self.source.train
        return dict(zip((shard.url for shard in shards), relative_names(shards), strict=True))

    @cached_property
    def _corpus(self) -> dict[str, Any]:
        source, names = self.source, self._names
        return {
            "files": len(source.train),
            "sizes": seal((names[shard.url], shard.size) for shard in source.train),
            "order": key_of([names[shard.url] for shard in source.train])[:16],
            "held_out": source.train[-1].part[1],
            "field": source.field,
            "tokenizer": source.tokenizer and source.tokenizer.vocabulary,
            "template": source.template and key_of(source.template.source, source.template.variables)[:16],
            "too_long": source.too_long,
        }

    def _content(self) -> dict[str, str | None]:
        """Seals against changes of the same size: the window's tokens, and samples of what follows."""
        names = self._names
        entries = self._open().entries if self.row or self.source.chat else []
        coming = self._order(self.epoch)[self.shard :][:_PROBED]
        samples = None
        if not any(shard.remote for shard in coming):
            with suppress(OSError):  # a shard that went missing is reported when needed, not by a checkpoint
                self._probes = {shard.url: self._probes.get(shard.url) or probe(shard) for shard in coming}
                samples = seal((names[url], digest) for url, digest in self._probes.items())
        return {"samples": samples, "tokens": seal((names[e.shard.url], e.digest) for e in entries)}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _POSITION} | self._corpus | self._content()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_corpus(state)
        self.epoch, self.shard, self.borrowed, self.row = (state[name] for name in _POSITION)
        self._window, self._probes = None, {}
        for name, now in self._content().items():
            if now and state[name] and now != state[name]:
                changed = culprit(state[name], now, self._names.values()) or "several files"
                also = ", or the tokenizer reads it differently" if name == "tokens" else ""
                raise self._refusal(f"the content of {changed} is different{also}")

    def _check_corpus(self, state: dict[str, Any]) -> None:
        now = self._corpus
        if now["sizes"] != state["sizes"]:
            changed = culprit(state["sizes"], now["sizes"], self._names.values())
            if now["files"] != state["files"]:
                added = f" ({changed} is new)" if changed else ""
                raise self._refusal(f"it had {state['files']} training files and has {now['files']}{added}")
            raise self._refusal(
                f"{changed} has another size" if changed else "files have other names or sizes"
            )
        causes = {
            "order": "its files are listed in another order",
            "held_out": "another part is held out (data.val_path, data.val_fraction, or the last files)",
            "field": f"data.field was {state['field']} and is {now['field']}",
            "tokenizer": "the tokenizer (data.tokenizer) is another one",
            "template": "the chat template (data.chat_template) is another one",
            "too_long": f"data.too_long was {state['too_long']} and is {now['too_long']}",
        }
        for name, cause in causes.items():
            if now[name] != state[name]:
                raise self._refusal(cause)

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"The data in {self.source.label} changed since the run began: {cause}. {RESUME_FIX}"
        )
