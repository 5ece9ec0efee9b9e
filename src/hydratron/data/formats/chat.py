"""Conversations. A record gives the template's tokens, in one text or several, and where its replies lie."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from hydratron.data.chat.meaning import conversation_of
from hydratron.data.chat.messages import messages_of
from hydratron.data.chat.template import Template
from hydratron.data.encoder import load_backend
from hydratron.data.formats import Chunk, Format, Job, _records
from hydratron.data.legacy.template import LegacyTemplate
from hydratron.errors import UserError

_BATCH = 1 << 18  # characters tokenized at a time


class _Conversation(NamedTuple):
    number: int
    text: str
    replies: list[tuple[int, int]]
    is_sequel: bool


def _conversations(file: IO[bytes], job: Job, settings: dict[str, Any]) -> Iterator[_Conversation]:
    label, unit = job.shard.label, _records.unit(job.shard)
    template = LegacyTemplate(**settings) if job.legacy else Template(**settings)
    read_record = messages_of if job.legacy else partial(conversation_of, ignored=job.ignore_keys)
    for number, record in _records.records(file, job, columns=()):
        try:
            texts = template.texts(read_record(record, job.field))
        except ValueError as error:
            fix = "" if "data.ignore_keys" in str(error) else " Repair or remove the record."
            raise UserError(f"{label}, {unit} {number}: {error}.{fix}") from None
        for order, (text, replies) in enumerate(texts):
            _records.check_unicode(text, label, number, count_lines=False)
            yield _Conversation(number, text, replies, is_sequel=order > 0)


def _chunk(backend: Any, dtype: type, batch: list[_Conversation]) -> Chunk:
    tokens: list[int] = []
    starts, replies = [], []
    encodings = backend.encode_batch([each.text for each in batch], add_special_tokens=False)
    for conversation, encoding in zip(batch, encodings, strict=True):
        firsts, ends = np.array(encoding.offsets).T
        # A token that holds any character of a reply belongs to it, such as a word with the space before it.
        for start, stop in conversation.replies:
            replies += [
                len(tokens) + ends.searchsorted(start, "right"),
                len(tokens) + firsts.searchsorted(stop),
            ]
        starts.append(len(tokens))
        tokens += encoding.ids
    return Chunk(
        np.array(tokens, dtype),
        starts=starts,
        numbers=[each.number for each in batch],
        replies=replies,
        sequels=[start for start, each in zip(starts, batch, strict=True) if each.is_sequel],
    )


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    assert job.tokenizer is not None
    settings, backend = load_backend(job.tokenizer)
    dtype = np.uint16 if settings["top"] < 1 << 16 else np.uint32
    batch, size = [], 0
    for conversation in _conversations(file, job, settings["template"]):
        batch.append(conversation)
        size += len(conversation.text)
        if size >= _BATCH:
            yield _chunk(backend, dtype, batch)
            batch, size = [], 0
    if batch:
        yield _chunk(backend, dtype, batch)


FORMAT = Format(
    read,
    {"chat": _records.SUFFIXES},
    shape="conversations",
    unit=_records.unit,
    tokenized=False,
    documents=True,
)
