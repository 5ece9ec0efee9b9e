"""A corpus: its sources, their cache, and the training and validation batches made of them."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import Any, Self

from hydratron.config.data import DataConfig
from hydratron.data.cache.converter import Cache
from hydratron.data.cache.storage import cache_root
from hydratron.data.chat.source import ChatSource
from hydratron.data.formats import formats
from hydratron.data.legacy import is_legacy
from hydratron.data.listing import identities, list_shards
from hydratron.data.source import Context, Source
from hydratron.data.stream.batch import Batch, make_batch, rank_slice
from hydratron.data.stream.blend import Position, Stream, check_version
from hydratron.data.stream.cursor import too_few_tokens
from hydratron.data.stream.window import Cutting
from hydratron.data.tokenizer import load_chat_template, separator_id
from hydratron.data.validation import Validation
from hydratron.errors import UserError
from hydratron.system import allow_more_open_files

DEFAULT_SEQ_LEN = 2048
_SOURCES = {"chat": ChatSource}


class Corpus:
    """`rank` and `world_size` are the data-parallel ones. Several processes may pass the same rank.

    With `cfg.chat_template`, the attribute `tokenizer` is a copy that has it, and the one to save.
    `position` is a state that a stream will load. It decides what is held out, before that stream exists.
    """

    def __init__(
        self,
        cfg: DataConfig,
        *,
        tokenizer: Any = None,
        vocab_size: int,
        seed: int,
        position: Position | None = None,
    ) -> None:
        if cfg.chat_template and tokenizer is not None:
            tokenizer = copy(tokenizer)
            tokenizer.chat_template = load_chat_template(cfg.chat_template)
        self.cfg, self.tokenizer, self.seed = cfg, tokenizer, seed
        allow_more_open_files()
        self.cache = Cache(cache_root(cfg.cache_dir), cfg.workers, cfg.window)
        self._context = Context(self.cache, tokenizer, vocab_size, cfg.separator)
        self._paused = [name for name, each in cfg.named_sources().items() if each.weight == 0]
        self._validation: Validation | None = None
        try:
            self.sources = self._open_sources(position)
            separator = self._separator()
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
            positions=cfg.isolate_documents or any(source.whole_records for source in self.sources),
            separator=separator,
        )

    def _open_sources(self, position: Position | None) -> list[Source]:
        saved = check_version(position)["sources"] if position else {}
        configs = {name: each for name, each in self.cfg.named_sources().items() if each.weight}
        legacy = {name: is_legacy(saved.get(name)) for name in configs}
        files = {name: list_shards(each, self.cache.root, legacy[name]) for name, each in configs.items()}
        if len(files) > 1:  # one source's folder may hold another's validation files
            held = identities([shard for each in files.values() for shard in each.validation])
            for name in (name for name in files if not legacy[name]):
                files[name].train[:] = [shard for shard in files[name].train if shard.identity not in held]
                if not files[name].train:
                    raise UserError(f"All files of data.sources.{name} are another source's validation set.")
        return [
            _SOURCES.get(each.kind, Source)(name, each, files[name], self._context, saved.get(name))
            for name, each in configs.items()
        ]

    def _sources_for(self, position: Position) -> list[Source]:
        saved = position["sources"]
        as_saved = (
            (each.legacy, each.held_out) == (is_legacy(saved[each.name]), saved[each.name]["held_out"])
            for each in self.sources
            if each.name in saved
        )
        return list(self.sources) if all(as_saved) else self._open_sources(position)

    def _separator(self) -> int | None:
        """For the files that do not say where their documents begin."""
        shards = (shard for source in self.sources for shard in source.train + source.validation)
        unmarked = self.cfg.isolate_documents and next(
            (s for s in shards if not formats()[s.format].documents), None
        )
        has_text = any(source.tokenizer and not source.whole_records for source in self.sources)
        if self.cfg.separator and not (unmarked or has_text or self._paused):
            raise UserError(
                "data.separator goes between documents of raw text, and there are none. Remove it."
            )
        if not unmarked:
            return None
        if (token := separator_id(self.tokenizer, self.cfg.separator)) is None:
            raise UserError(
                f"{unmarked.label} does not say where its documents begin, so data.isolate_documents "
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
        """What a model that was trained on this corpus ends its turn or its document with."""
        turns_first = sorted(self.sources, key=lambda source: not source.whole_records)
        return list(dict.fromkeys(token for source in turns_first for token in sorted(source.stop_tokens)))

    def epoch_rows(self) -> int:
        """The rows in one pass over the training data, all of which is converted for this.

        A blend's pass lasts until each source in use has been through once, so others may repeat in it.
        """
        rows = []
        for source in self.sources:
            source.convert(source.train)
            rows.append(sum(map(len, source.windows(self.cut, validation=False))))
            if not rows[-1]:
                raise too_few_tokens(source, self.seq_len)
        weights = [source.cfg.weight for source in self.sources]
        end = max((count - 0.5) / weight for count, weight in zip(rows, weights, strict=True))  # see `stream`
        return sum(max(count, int(end * weight + 0.5)) for count, weight in zip(rows, weights, strict=True))

    def stream(self, global_batch: int, rank: int = 0, world_size: int = 1) -> Stream:
        return Stream(
            self.sources,
            self._sources_for,
            self._paused,
            self.cut,
            seed=self.seed,
            shuffle=self.cfg.shuffle,
            global_batch=global_batch,
            rank=rank,
            world_size=world_size,
        )

    def validation(
        self,
        global_batch: int,
        rank: int = 0,
        world_size: int = 1,
        max_batches: int | None = None,
        max_tokens: int | None = None,
    ) -> Iterator[Batch]:
        """Each validation row once, or under a limit an even sample of them, in a fixed order.

        Rows without targets fill up the last batch.
        """
        places = rank_slice(global_batch, rank, world_size)
        if self._validation is None or self._validation.sources != self.sources:
            self._validation = Validation(list(self.sources), self.cut)
        limits = [max_batches and max_batches * global_batch, max_tokens and -(-max_tokens // self.seq_len)]
        rows = self._validation.rows(min((limit for limit in limits if limit is not None), default=None))
        for batch in iter(lambda: list(islice(rows, global_batch)), []):
            mine = [batch[place] if place < len(batch) else [] for place in places]
            yield make_batch(mine, places, self.cut)

    def close(self) -> None:
        """Stop the background work. Conversions that were finished stay in the cache."""
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
