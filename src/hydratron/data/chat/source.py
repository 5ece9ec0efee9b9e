"""A source of conversations."""

import logging
from typing import Any

import numpy as np

from hydratron.data.cache.entry import Entry
from hydratron.data.chat.packing import Packing, check_all_fit
from hydratron.data.chat.template import BaseTemplate, Template
from hydratron.data.legacy.template import LegacyTemplate
from hydratron.data.shard import Shard
from hydratron.data.source import Source
from hydratron.data.stream.window import Cutting, Rows

log = logging.getLogger(__name__)


class ChatSource(Source):
    """All of its files are packed together, so they make one window."""

    whole_records = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.too_long = self.cfg.too_long or ("drop" if self.legacy else "error")
        self._packings: dict[tuple[int, bool], Packing] = {}

    def _template(self, tokenizer: Any) -> BaseTemplate:
        return (LegacyTemplate if self.legacy else Template).of(tokenizer)

    def window_size(self, cut: Cutting) -> int:
        return len(self.train) + len(self.validation)

    def open_window(
        self, shards: list[Shard], first: int, borrowed: int, cut: Cutting, validation: bool
    ) -> Rows:
        return self._packing(cut.seq_len, validation)

    def prepare_rows(self, cut: Cutting) -> None:
        self._packing(cut.seq_len, validation=False)

    def records(self, entry: Entry) -> dict[str, int]:
        edges = entry.record_starts.searchsorted(np.ravel(entry.spans()))
        return {"conversation(s)": int((edges[1::2] - edges[::2]).sum())}

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.template.stop_tokens if self.template else ()

    def _packing(self, seq_len: int, validation: bool) -> Packing:
        """What became of the conversations is logged once."""
        if (key := (seq_len, validation)) not in self._packings:
            assert self.too_long is not None
            self.convert(self.validation + self.train)
            if self.too_long == "error" and not self._packings:
                files = {shard.url: shard._replace(part=None) for shard in self.train + self.validation}
                check_all_fit([self.entry(shard) for shard in files.values()], seq_len, self.label)
            entries = [self.entry(shard) for shard in (self.validation if validation else self.train)]
            label = f"The {'validation' if validation else 'training'} set of {self.label}"
            self._packings[key] = Packing(entries, seq_len, self.too_long, label)
            log.info("%s", self._packings[key].summary)
        return self._packings[key]
