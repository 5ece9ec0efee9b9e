"""metrics.jsonl: one JSON object per logged step, each step once."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def rewind(path: Path, last_step: int | None) -> Row | None:
    """Drop the rows that a resumed run will log again, and return the last row that the file held."""
    keep, row = 0, None
    for row, end in _rows_and_ends(path):
        if last_step is not None and row["step"] <= last_step:
            keep = end
    if path.exists():
        os.truncate(path, keep)
    return row


def read(path: Path) -> list[Row]:
    return [row for row, _ in _rows_and_ends(path)]


def append(path: Path, row: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, and strict readers refuse a file with them.
    finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def _rows_and_ends(path: Path) -> Iterator[tuple[Row, int]]:
    """A kill can cut the last line short, and a power cut can garble those after the last checkpoint."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if line.endswith(b"\n"):
                    yield json.loads(line), file.tell()
