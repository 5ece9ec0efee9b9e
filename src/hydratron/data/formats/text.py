"""Raw text. A .txt file is one document, and so is each record of the other containers.

A document's tokens are those that the tokenizer begins a text with, the text's own, and the separator.
"""

import reprlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from hydratron.data.encoder import Encoder, Passage, load_encoder
from hydratron.data.formats import Chunk, Format, Job, _records
from hydratron.data.shard import split_suffix
from hydratron.errors import UserError

_BATCH = 1 << 20  # characters tokenized at a time


def _blocks(file: IO[bytes], job: Job) -> Iterator[str]:
    text, label, line = _records.as_text(file), job.shard.label, 1
    while block := text.read(_records.BLOCK):
        if not job.legacy:
            _records.check_not_wide(block, label, line)
        yield _records.check_unicode(block, label, line)
        line += block.count("\n")


def _text_of(record: Any, fields: tuple[str, ...], where: str) -> str:
    if isinstance(record, dict):
        field = next((name for name in fields if name in record), None)
        if field is None:
            raise UserError(
                f"{where}: there is no field {' or '.join(map(repr, fields))}, only "
                f"{reprlib.repr(list(record))}. Name the one that holds the text with data.field."
            )
        record, where = record[field], f"{where}, field {field!r}"
    if not isinstance(record, str):
        raise UserError(f"{where}: expected text but found {reprlib.repr(record)}. Repair or remove it.")
    return record


def _documents(file: IO[bytes], job: Job) -> Iterator[tuple[int, Iterable[str]]]:
    """Each document's number in the file, and its text in blocks."""
    label, unit = job.shard.label, _records.unit(job.shard)
    if split_suffix(label)[0] == ".txt" and not job.reader:
        yield 1, _blocks(file, job)
        return
    fields = (job.field,) if job.field else ("text", "content")
    for number, record in _records.records(file, job, fields):
        text = _text_of(record, fields, f"{label}, {unit} {number}")
        yield number, [_records.check_unicode(text, label, number, count_lines=False)]


def _chunk(encoder: Encoder, batch: list[tuple[int, Passage]]) -> Chunk:
    tokens: list[int] = []
    starts, numbers = [], []
    for (number, passage), ids in zip(batch, encoder.encode([passage for _, passage in batch]), strict=True):
        if passage.first:
            starts.append(len(tokens))
            numbers.append(number)
        tokens += ids
    return Chunk(np.array(tokens, encoder.dtype), starts=starts, numbers=numbers)


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    assert job.tokenizer is not None
    encoder = load_encoder(job.tokenizer)
    batch, size = [], 0
    for number, blocks in _documents(file, job):
        for passage in encoder.passages(blocks):
            batch.append((number, passage))
            size += len(passage.text) + 64  # a short document costs more memory than its characters
            if size >= _BATCH:
                yield _chunk(encoder, batch)
                batch, size = [], 0
    if batch:
        yield _chunk(encoder, batch)


FORMAT = Format(
    read,
    {"text": (".txt", *_records.SUFFIXES), "falcon": (".parquet",)},
    shape="stream",
    unit=_records.unit,
    tokenized=False,
    documents=True,
)
