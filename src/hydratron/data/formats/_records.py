"""The containers that hold records: JSON Lines, JSON and Parquet. Each is read a little at a time."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from hydratron.data.formats import Job
from hydratron.data.shard import Shard, split_suffix
from hydratron.errors import JSON_ERRORS, UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
MAX_RECORD = 64 << 20  # bytes of a line, or characters of a JSON value
BLOCK = 1 << 20

# UTF-16 and UTF-32 have a zero byte in every space. One alone is a stray character.
_WIDE = re.compile(r"\0.{0,40}\0", re.DOTALL)

Records = Iterator[tuple[int, Any]]


def unit(shard: Shard) -> str:
    """What a record's number counts: lines from 1, as editors do, or rows from 0, as pandas does.

    A .txt file has no records, so a place in it is a token.
    """
    if shard.has_reader:
        return "record"
    return {".parquet": "row", ".txt": "token"}.get(split_suffix(shard.label)[0], "line")


def records(file: IO[bytes], job: Job, columns: Sequence[str]) -> Records:
    """Each record with its number. Parquet reads only the first of `columns` that it has."""
    if job.reader:
        return job.reader.records(file)
    shard = job.shard
    suffix = split_suffix(shard.label)[0]
    if suffix == ".parquet":
        return _parquet(file, shard.label, columns)
    return (_json if suffix == ".json" else _json_lines)(as_text(file), shard.label)


def as_text(file: IO[bytes]) -> IO[str]:
    """Bytes that are not UTF-8 pass through as surrogates, for `check_unicode` to name their line."""
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")


def check_unicode(text: str, label: str, line: int, *, count_lines: bool = True) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start) if count_lines else 0
        raise UserError(f"{label}, line {line}: the text is not valid UTF-8. Save it as UTF-8.") from None
    return text


def check_not_wide(text: str, label: str, line: int) -> str:
    """Without a byte-order mark, UTF-16 often passes for UTF-8."""
    if "\0" in text and (found := _WIDE.search(text)):
        line += text.count("\n", 0, found.start())
        raise UserError(
            f"{label}, line {line}: the text is full of NUL bytes, so it is UTF-16, UTF-32 or damaged. "
            "Save it as UTF-8."
        )
    return text


def _reason(error: Exception) -> str:
    """For valid JSON that Python refuses."""
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error).partition(";")[0]


def _too_long(label: str, line: int) -> UserError:
    return UserError(f"{label}, line {line}: a record is longer than {MAX_RECORD >> 20} MiB. Split it.")


def _json_lines(text: IO[str], label: str) -> Records:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(label, number)
        if line := line.strip().lstrip("\ufeff"):  # files joined with `cat` have byte-order marks inside
            try:
                yield number, json.loads(check_unicode(check_not_wide(line, label, number), label, number))
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{label}, line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                    "Each line must be one whole record: repair it, or name the file .json if it is one list."
                ) from None
            except JSON_ERRORS as error:
                raise UserError(f"{label}, line {number}: {_reason(error)}. Repair or remove it.") from None


class _JsonScanner:
    """Reads JSON values one by one from a buffer that it refills.

    ijson cannot say on which line a record or an error lies, and refuses the NaN that Python writes.
    """

    def __init__(self, text: IO[str], label: str) -> None:
        self._text, self._label, self._buffer, self._at = text, label, "", 0
        self._decode = json.JSONDecoder().raw_decode
        self._content = re.compile(r"\S").search
        self.line = 1

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(max(BLOCK, len(rest)))
        text = check_not_wide(rest + more, self._label, self.line)
        self._buffer, self._at = check_unicode(text, self._label, self.line), 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := self._content(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._refill():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                lines = self._buffer.count("\n", self._at, error.pos)
                may_go_on = self._buffer.find("\n", error.pos + 1) < 0
                if may_go_on and len(self._buffer) - self._at > MAX_RECORD:
                    raise _too_long(self._label, line) from None
                if not (may_go_on and self._refill()):
                    raise self.error(error.msg, lines) from None
            except JSON_ERRORS as error:
                raise UserError(
                    f"{self._label}, line {line}: {_reason(error)}. Repair or remove it."
                ) from None
            else:
                self._move(end)
                return line, value

    def error(self, cause: str, lines: int = 0) -> UserError:
        where = f"{self._label}, line {self.line + lines}"
        return UserError(f"{where}: not valid JSON ({cause}). Repair it, or copy it again if it is cut off.")


def _json(text: IO[str], label: str) -> Records:
    """Lists of records, or records one after another: many corpora name their JSON Lines `.json`."""
    scanner = _JsonScanner(text, label)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
        elif not scanner.take("]"):
            yield scanner.value()
            while scanner.take(","):
                yield scanner.value()
            if not scanner.take("]"):
                raise scanner.error("Expecting ',' or ']'")


def _parquet(file: IO[bytes], label: str, columns: Sequence[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
        # With none of the columns there, all are read, so that the caller's message can list them.
        wanted = [name for name in columns if name in table.schema_arrow.names][:1] or None
        for batch in table.iter_batches(256, columns=wanted, use_threads=False):
            yield from enumerate(batch.to_pylist(), number)
            number += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{label} is cut off or is not Parquet, from row {number} on ({error}). Copy it again."
        ) from None
