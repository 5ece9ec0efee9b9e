"""A corpus: its sources, their cache, and the training and validation batches made of them."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any, Self

from hydratron.config.data import DataConfig
from hydratron.data.batch import Batch, make_batch, rank_slice
from hydratron.data.cache import Cache
from hydratron.data.cursor import too_few_tokens
from hydratron.data.entry import Row
from hydratron.data.formats import formats
from hydratron.data.packing import Packing
from hydratron.data.shard import Shard
from hydratron.data.source import Source
from hydratron.data.storage import cache_root
from hydratron.data.stream import Stream
from hydratron.data.tokenizer import load_chat_template
from hydratron.data.window import Cutting, Window, open_window
from hydratron.errors import UserError

DEFAULT_SEQ_LEN = 2048


class Corpus:
    """`rank` and `world_size` are the data-parallel ones. Several processes may pass the same rank.

    `cfg.chat_template` is set on `tokenizer`, so that whoever saves the tokenizer saves the template too.
    """

    def __init__(self, cfg: DataConfig, *, tokenizer: Any = None, vocab_size: int, seed: int) -> None:
        self.cfg, self.tokenizer, self.seed = cfg, tokenizer, seed
        if cfg.chat_template and tokenizer is not None:
            tokenizer.chat_template = load_chat_template(cfg.chat_template)
        self.cache = Cache(cache_root(cfg.cache_dir), cfg.workers, cfg.window)
        configs = cfg.named_sources()
        self._paused = [name for name, each in configs.items() if each.weight == 0]
        try:
            self.sources = [
                Source(name, each, self.cache, tokenizer, vocab_size)
                for name, each in configs.items()
                if each.weight
            ]
            end_of_text = self._end_of_text() if cfg.isolate_documents else None
            own = None if cfg.seq_len else self._row_length()
        except BaseException:
            self.close()
            raise
        self.seq_len: int = cfg.seq_len or own or DEFAULT_SEQ_LEN
        self.cut = Cutting(
            self.seq_len,
            own_length=cfg.seq_len is None,
            window=cfg.window,
            isolate=cfg.isolate_documents,
            positions=cfg.isolate_documents or any(source.chat for source in self.sources),
            end_of_text=end_of_text,
        )

    def _end_of_text(self) -> int | None:
        token = getattr(self.tokenizer, "eos_token_id", None)
        for shard in (shard for source in self.sources for shard in source.train + source.validation):
            if token is None and not formats()[shard.format].documents:
                raise UserError(
                    f"{shard.label} does not say where its documents begin, so data.isolate_documents "
                    "needs their end-of-text token. Set data.tokenizer to the one that it was made with."
                )
        return token

    def _row_length(self) -> int | None:
        lengths = {source.label: length for source in self.sources if (length := source.row_length())}
        if len(set(lengths.values())) > 1 or 1 in lengths.values():
            found = ", ".join(f"{length} in {label}" for label, length in lengths.items())
            raise UserError(f"The rows have no one length to train on: {found}. Set data.seq_len.")
        return next(iter(lengths.values()), None)

    @property
    def has_validation(self) -> bool:
        """False where the user chose `val_fraction=0`. `validation` then yields nothing."""
        return any(source.validation for source in self.sources)

    @property
    def stop_tokens(self) -> list[int]:
        """What a model that was trained on these conversations ends its turn with."""
        return sorted(
            {token for each in self.sources if each.template for token in each.template.stop_tokens}
        )

    def epoch_rows(self) -> int:
        """The rows in one pass over the training data, all of which is converted for this.

        A blend's pass lasts until each source in use has been through once, so others may repeat in it.
        """
        rows = []
        for source in self.sources:
            source.convert(source.train)
            rows.append(sum(map(len, self._windows(source, source.train, validation=False))))
            if not rows[-1]:
                raise too_few_tokens(source, self.seq_len)
        weights = [source.cfg.weight for source in self.sources]
        end = max((count - 0.5) / weight for count, weight in zip(rows, weights, strict=True))  # see `stream`
        return sum(max(count, int(end * weight + 0.5)) for count, weight in zip(rows, weights, strict=True))

    def _windows(self, source: Source, shards: list[Shard], validation: bool) -> Iterator[Window | Packing]:
        borrowed = 0
        for first in range(0, len(shards), self.cut.window_of(source)):
            window = open_window(source, shards, first, borrowed, self.cut, validation)
            borrowed = window.borrowed
            yield window

    def stream(self, global_batch: int, rank: int = 0, world_size: int = 1) -> Stream:
        return Stream(
            self.sources,
            self._paused,
            self.cut,
            seed=self.seed,
            shuffle=self.cfg.shuffle,
            global_batch=global_batch,
            rank=rank,
            world_size=world_size,
        )

    def validation(
        self, global_batch: int, rank: int = 0, world_size: int = 1, max_batches: int | None = None
    ) -> Iterator[Batch]:
        """Each validation row once, in a fixed order. Rows without targets fill up the last batch."""
        places = rank_slice(global_batch, rank, world_size)
        # Sources take turns, so that the first batches of a blend hold all of them.
        turns = zip_longest(*(self._validation_rows(source) for source in self.sources if source.validation))
        rows = (row for turn in turns for row in turn if row)
        for batch in islice(iter(lambda: list(islice(rows, global_batch)), []), max_batches):
            mine = [batch[place] if place < len(batch) else [] for place in places]
            yield make_batch(mine, places, self.cut)

    def _validation_rows(self, source: Source) -> Iterator[Row]:
        shards, targets = source.validation, False
        for window in self._windows(source, shards, validation=True):
            for number in range(len(window)):
                row = window[number]
                targets = targets or sum(piece.stop - piece.start for piece in row) > 1
                yield row
        if not targets:
            raise UserError(
                f"The validation set of {source.label} has nothing to predict ({shards[-1].label}). "
                "Point data.val_path at a file with at least two tokens."
            )

    def close(self) -> None:
        """Stop the background work. Conversions that were finished stay in the cache."""
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
