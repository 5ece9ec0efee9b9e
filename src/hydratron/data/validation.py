"""The rows of all sources' validation sets, and an even sample of them that only the data decides."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, zip_longest

from hydratron.data.cache.entry import Row
from hydratron.data.hold_out import spread
from hydratron.data.source import Source
from hydratron.data.stream.window import Cutting, Rows
from hydratron.errors import UserError

log = logging.getLogger(__name__)


class Validation:
    """The validation rows of all sources, taking turns."""

    def __init__(self, sources: list[Source], cut: Cutting) -> None:
        self.sources, self._cut = sources, cut

    def rows(self, limit: int | None) -> Iterator[Row]:
        turns = zip_longest(*(self._places(source) for source in self.sources if source.validation))
        places: Iterator[tuple[Rows, int]] = (place for turn in turns for place in turn if place)
        if any(source.legacy for source in self.sources):
            places = islice(places, limit)
        elif self._size > (limit or self._size):
            chosen = set(spread(limit or 0, self._size).tolist())
            places = (place for number, place in enumerate(places) if number in chosen)
        return (window[number] for window, number in places)

    def _places(self, source: Source) -> Iterator[tuple[Rows, int]]:
        for window in source.windows(self._cut, validation=True):
            yield from ((window, number) for number in range(len(window)))

    @cached_property
    def _size(self) -> int:
        return sum(self._survey(source) for source in self.sources if source.validation)

    def _survey(self, source: Source) -> int:
        """Convert and check a source's validation set, say what it is, and count its rows."""
        source.convert(source.validation)
        rows, tokens, files, counts = 0, 0, 0, Counter[str]()
        for window in source.windows(self._cut, validation=True):
            rows += len(window)
            for entry in window.entries:
                tokens += (held := sum(stop - start for start, stop in entry.spans()))
                files += held > 0
                counts.update(source.records(entry))
        if tokens < 2:
            raise UserError(
                f"The validation set of {source.label} has nothing to predict "
                f"({source.validation[-1].label}). Point data.val_path at a file with at least two tokens."
            )
        if source.held_out:
            what = "".join(f"{count:,} {unit} with " for unit, count in counts.items()) + f"{tokens:,} tokens"
            log.info(
                f"Held out for validation: {what}, drawn from all of {source.label} "
                f"and found in {files:,} of its {len(source.train):,} file(s)"
            )
        return rows
