"""metrics.jsonl: one JSON object per logged step, each step once."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    for line in _whole_lines(path):
        yield json.loads(line)


def rewind(path: Path, last_step: int | None) -> Row | None:
    """Drop the rows that a resumed run will log again, and return the last row that the file held."""
    keep, row = 0, None
    for line in _whole_lines(path):
        row = json.loads(line)
        if last_step is not None and row["step"] <= last_step:
            keep += len(line)
    if path.exists():
        os.truncate(path, keep)
    return row


def append(path: Path, row: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, and strict readers refuse a file with them.
    finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def _whole_lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))  # a kill can cut the last one short
