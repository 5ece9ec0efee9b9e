"""The tokenizer as a worker uses it: loaded from a file in the cache, and able to take any length of text.

Tokenizing takes over a hundred bytes of memory for each character, so a long document goes in passages. To
give the same tokens as the whole, a passage ends only where a token does, and the next one is tokenized
behind a little of the text before it, so that the tokenizer does not take it for the start of a document.
"""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PASSAGE = 1 << 16  # characters
_CONTEXT = 128
# Places to cut, the safest first. The last one serves text without words, such as DNA.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w) ", r"(?<=\w)\W", r"(?s).")]


class Passage(NamedTuple):
    """A part of a document that is tokenized in one go."""

    text: str
    skip: int  # how many of its tokens repeat the end of the passage before
    first: bool
    last: bool


class Encoder:
    """Turns documents of any length into tokens."""

    def __init__(self, tokenize: Callable[[list[str]], list[list[int]]], settings: dict[str, Any]) -> None:
        self._tokenize, self._prefix, self._separator = tokenize, settings["prefix"], settings["separator"]
        self.dtype = np.uint16 if settings["top"] < 1 << 16 else np.uint32

    def encode(self, passages: list[Passage]) -> Iterator[list[int]]:
        for passage, ids in zip(passages, self._tokenize([each.text for each in passages]), strict=True):
            yield self._prefix * passage.first + ids[passage.skip :] + [self._separator] * passage.last

    def passages(self, blocks: Iterable[str]) -> Iterator[Passage]:
        """One document, given in blocks of any size. An empty document has no passages."""
        text, skip, first = "", 0, True
        for block in blocks:
            text, start = text + block, 0
            while len(text) - start > 2 * PASSAGE:
                cut, repeated = self._cut(text, start + PASSAGE)
                yield Passage(text[start:cut], skip, first, last=False)
                start, skip, first = cut - _CONTEXT, repeated, False
            text = text[start:]
        if text:
            yield Passage(text, skip, first, last=True)

    def _cut(self, text: str, start: int) -> tuple[int, int]:
        """A place soon after `start` where a token ends, and how many tokens the context before it has."""
        for pattern in _CUTS:
            for match in islice(pattern.finditer(text, start, start + PASSAGE // 2), _CONTEXT):
                cut = match.start()
                context = text[cut - _CONTEXT : cut]
                before, across = self._tokenize([context, context + text[cut : cut + _CONTEXT]])
                if across[: len(before)] == before:
                    return cut, len(before)
        return cut, len(before)  # one token seems to span it all: cutting that loses no text


@cache
def load_backend(path: Path) -> tuple[dict[str, Any], Any]:
    """Load what `tokenizer.export_tokenizer` wrote: its settings, and the tokenizer."""
    header, body = path.read_bytes().split(b"\n", 1)
    settings = json.loads(header)
    if not settings["backend"]:
        return settings, pickle.loads(body)  # the user's own tokenizer object, never a data file
    from tokenizers import Tokenizer

    backend = Tokenizer.from_buffer(body)
    backend.encode_special_tokens = settings["split_special_tokens"]
    return settings, backend


def load_encoder(path: Path) -> Encoder:
    settings, backend = load_backend(path)

    def tokenize(texts: list[str]) -> list[list[int]]:
        if settings["backend"]:
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return backend(texts, add_special_tokens=False, verbose=False)["input_ids"]

    return Encoder(tokenize, settings)
