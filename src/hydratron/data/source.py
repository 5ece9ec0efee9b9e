"""A source is one list of shards with its way of reading them. A blend has several."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import as_completed
from typing import Any

from hydratron.config.data import SourceConfig
from hydratron.data.cache import Cache
from hydratron.data.entry import Entry, read_footer
from hydratron.data.files import label_of
from hydratron.data.formats import Job, formats
from hydratron.data.listing import hold_out, list_shards
from hydratron.data.packing import Packing
from hydratron.data.shard import Shard
from hydratron.data.template import Template
from hydratron.data.tokenizer import export_tokenizer
from hydratron.errors import UserError

log = logging.getLogger(__name__)

_MAYBE_EMPTY = 1 << 13  # bytes. A file without tokens still has a header or a footer.


class Source:
    def __init__(self, name: str, cfg: SourceConfig, cache: Cache, tokenizer: Any, vocab_size: int) -> None:
        self.name, self.cfg, self._cache, self._vocab_size = name, cfg, cache, vocab_size
        self.label = label_of(cfg.path or "the demo corpus")
        self.train, self.validation = list_shards(cfg, cache.root)
        self.tokenizer = self.template = None
        self.chat = cfg.kind == "chat"
        self.too_long = (cfg.too_long or "drop") if self.chat else None
        self._packings: dict[tuple[int, bool], Packing] = {}
        self.field = cfg.field or ("content" if cfg.kind == "falcon" else None)
        known = formats()
        if raw := next((s for s in self.train + self.validation if not known[s.format].tokenized), None):
            if tokenizer is None:
                raise UserError(f"{raw.label} holds raw text, which needs a tokenizer. Set data.tokenizer.")
            self.template = Template.of(tokenizer) if self.chat else None
            self.tokenizer = export_tokenizer(tokenizer, cache.root, self.template)
        elif cfg.field is not None:
            raise UserError(
                f"{self.label} lists packed shards only, which have no fields. Remove data.field."
            )
        if not self.validation and cfg.val_fraction != 0:
            while len(self.train) > 1 and self._is_empty(self.train[-1]):  # it would be all that is held out
                self.train.pop()
            self.train, self.validation = hold_out(self.train, cfg.val_fraction)

    def _is_empty(self, shard: Shard) -> bool:
        return shard.size < _MAYBE_EMPTY and len(self.entry(shard).tokens) == 0

    def job(self, shard: Shard) -> Job:
        return self._cache.job(shard, self.field, self.tokenizer.path if self.tokenizer else None)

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
        futures = [self._cache.request(job, hurry=True) for job in jobs.values() if read_footer(job) is None]
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        quiet = not futures or os.environ.get("RANK", "0") != "0"
        with Progress(*columns, console=Console(stderr=True), disable=quiet) as progress:
            for future in progress.track(as_completed(futures), len(futures), description="Preparing shards"):
                future.result()
        return len(futures)

    def packing(self, seq_len: int, validation: bool) -> Packing:
        """The rows of a chat source. What became of its conversations is logged once."""
        if (key := (seq_len, validation)) not in self._packings:
            assert self.too_long is not None
            self.convert(self.validation + self.train)
            entries = [self.entry(shard) for shard in (self.validation if validation else self.train)]
            label = f"The {'validation' if validation else 'training'} set of {self.label}"
            self._packings[key] = Packing(entries, seq_len, self.too_long, label)
            log.info("%s", self._packings[key].summary)
        return self._packings[key]

    def row_length(self) -> int | None:
        """The rows' own length. Validation shards are asked first: a resumed run still needs those."""
        known = formats()
        for shard in self.validation + self.train:
            if known[shard.format].shape in ("rows", "either") and len((entry := self.entry(shard)).tokens):
                return entry.row_length
        return None
