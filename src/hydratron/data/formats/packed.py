"""Falcon's packed shards: a pickled list of rows of one length, the last one filled up with id 0."""

import pickle
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from hydratron.data.formats import Chunk, Format, Job
from hydratron.data.formats._unpickle import RowLoader
from hydratron.errors import UserError

_EXPECTED = "A shard must be one pickled list of equally long lists of integers, or a NumPy integer array."


def _load(file: IO[bytes], label: str) -> Any:
    try:
        rows = RowLoader(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise UserError(f"{label} is cut off after {file.tell()} bytes. Copy or pack it again.") from None
        cause = error if isinstance(error, pickle.UnpicklingError) else repr(error)
        raise UserError(f"{label} cannot be loaded: {cause}. {_EXPECTED}") from None
    if file.read(1):
        raise UserError(f"{label} goes on after the end of its pickle. {_EXPECTED}")
    if not isinstance(rows, list) and not (isinstance(rows, np.ndarray) and rows.ndim):
        raise UserError(f"{label} holds a {type(rows).__name__}. {_EXPECTED}")
    return rows


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    label = job.shard.label
    rows = _load(file, label)
    for number, row in enumerate(rows):
        if not isinstance(row, np.ndarray) or row.ndim != 1 or row.dtype.kind not in "iu":
            raise UserError(f"{label}, row {number}: it is not a list of integers. {_EXPECTED}")
        if len(row) != len(rows[0]):
            raise UserError(
                f"{label}, row {number}: it has {len(row)} tokens, but row 0 has {len(rows[0])}. "
                "Pack rows of one length, and fill the last one up with id 0."
            )
    if len(rows) == 0 or len(rows[0]) == 0:
        return
    dtype = np.result_type(*{row.dtype for row in rows})
    dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)  # uint64 and a signed type make a float
    step = max(1, (1 << 20) // len(rows[0]))
    for start in range(0, len(rows), step):
        block = list(rows[start : start + step])
        if start + step >= len(rows):
            block[-1] = np.trim_zeros(block[-1], "b")
        yield Chunk(np.concatenate(block, dtype=dtype), row_length=len(rows[0]))


FORMAT = Format(read, {"falcon": (".pkl",)}, shape="rows")
