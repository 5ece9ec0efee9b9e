"""A source is one list of shards with its way of reading them. A blend has several."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import as_completed
from typing import Any, NamedTuple

from hydratron.config.code import source_digest
from hydratron.config.data import SourceConfig
from hydratron.data.cache.converter import Cache
from hydratron.data.cache.entry import Entry, read_footer
from hydratron.data.chat.template import BaseTemplate
from hydratron.data.files import label_of
from hydratron.data.formats import Job, Reader, formats
from hydratron.data.hold_out import Plan
from hydratron.data.legacy import SourceState, is_legacy
from hydratron.data.legacy.tail import hold_out_tail
from hydratron.data.retrying import Unavailable
from hydratron.data.shard import Shard, Split
from hydratron.data.stream.window import Cutting, Rows, Window
from hydratron.data.tokenizer import export_tokenizer
from hydratron.errors import UserError

log = logging.getLogger(__name__)

_MAYBE_EMPTY = 1 << 13  # bytes. A file without tokens still has a header or a footer.


class Context(NamedTuple):
    """What all sources of a corpus share."""

    cache: Cache
    tokenizer: Any
    vocab_size: int
    separator: str | None


class Source:
    """Text or tokens, cut into rows of one length. `ChatSource` packs conversations instead."""

    whole_records = False  # whether a record is always kept whole, and apart from the others in its row
    too_long: str | None = None
    template: BaseTemplate | None = None

    def __init__(
        self, name: str, cfg: SourceConfig, files: Split, context: Context, saved: SourceState | None
    ) -> None:
        """`saved` is this source's state in the run that goes on, if there is one."""
        self.name, self.cfg, self._cache, self._vocab_size = name, cfg, context.cache, context.vocab_size
        self.label = label_of(cfg.path or "the demo corpus")
        self.train, self.validation = files
        self.legacy = is_legacy(saved)
        self.field = cfg.field or ("content" if cfg.kind == "falcon" else None)
        self._reader = Reader(cfg.reader, source_digest(cfg.reader.target)) if cfg.reader else None
        self.tokenizer = None
        known = formats()
        if raw := next((s for s in self.train + self.validation if not known[s.format].tokenized), None):
            if context.tokenizer is None:
                raise UserError(f"{raw.label} holds raw text, which needs a tokenizer. Set data.tokenizer.")
            self.template = self._template(context.tokenizer)
            self.tokenizer = export_tokenizer(
                context.tokenizer, self._cache.root, self.template, context.separator, not self.legacy
            )
        elif cfg.field is not None:
            raise UserError(
                f"{self.label} lists packed shards only, which have no fields. Remove data.field."
            )
        self.held_out = self._hold_out(saved)

    def _template(self, tokenizer: Any) -> BaseTemplate | None:
        return None

    def _hold_out(self, saved: SourceState | None) -> Any:
        """Returns what was decided, for the stream's state."""
        if self.validation or self.cfg.val_fraction == 0:
            return 1.0 if self.legacy else None
        if self.legacy:
            while len(self.train) > 1 and self._is_empty(self.train[-1]):
                self.train.pop()
            (self.train, self.validation), cut = hold_out_tail(self.train, self.cfg.val_fraction)
            return cut
        plan = Plan.of(self.train, self.cfg.val_fraction, self.whole_records, saved and saved["held_out"])
        self.train, self.validation = plan.split(self.train)
        return plan._asdict()

    def _is_empty(self, shard: Shard) -> bool:
        return shard.size < _MAYBE_EMPTY and len(self.entry(shard).tokens) == 0

    def job(self, shard: Shard) -> Job:
        tokenizer = self.tokenizer.path if self.tokenizer else None
        ignore_keys = sorted(self.cfg.ignore_keys or ())
        return self._cache.job(shard, self.field, tokenizer, ignore_keys, self.legacy, self._reader)

    def prefetch(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._cache.request(self.job(shard))

    def entry(self, shard: Shard) -> Entry:
        """Waits for the conversion if it has to."""
        entry = self._cache.get(self.job(shard))
        entry.check_ids(self._vocab_size)
        return entry

    def convert(self, shards: Iterable[Shard]) -> int:
        """Convert shards in parallel, and wait. Returns how many were not in the cache."""
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

        jobs = {(job := self.job(shard)).folder: job for shard in shards}
        futures = {self._cache.request(job, hurry=True): job for job in jobs.values() if not read_footer(job)}
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        quiet = not futures or os.environ.get("RANK", "0") != "0"
        with Progress(*columns, console=Console(stderr=True), disable=quiet) as progress:
            for future in progress.track(as_completed(futures), len(futures), description="Preparing shards"):
                try:
                    future.result()
                except Unavailable:
                    self._cache.wait(futures[future])
        return len(futures)

    def window_size(self, cut: Cutting) -> int:
        """How many shards have their rows shuffled together."""
        return cut.window

    def open_window(
        self, shards: list[Shard], first: int, borrowed: int, cut: Cutting, validation: bool
    ) -> Rows:
        return Window(self, shards, first, borrowed, cut, keep_tail=validation)

    def windows(self, cut: Cutting, validation: bool) -> Iterator[Rows]:
        """One pass over the training or the validation files, in their own order."""
        shards, borrowed = self.validation if validation else self.train, 0
        for first in range(0, len(shards), self.window_size(cut)):
            window = self.open_window(shards, first, borrowed, cut, validation)
            borrowed = window.borrowed
            yield window

    def prepare_rows(self, cut: Cutting) -> None:
        """Whatever `hydratron prepare` can do beyond converting the shards."""

    def records(self, entry: Entry) -> dict[str, int]:
        """How many whole records are in use of it, by the word for them."""
        return {}

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        separator = self.tokenizer and self.tokenizer.separator
        return () if separator is None else (separator,)

    def row_length(self) -> int | None:
        """The rows' own length. Validation shards are asked first: a resumed run still needs those."""
        known = formats()
        for shard in self.validation + self.train:
            if known[shard.format].shape in ("rows", "either") and len((entry := self.entry(shard)).tokens):
                return entry.row_length
        return None
