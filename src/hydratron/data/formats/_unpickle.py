"""Unpickling rows of token ids without running code, and without holding them all as Python integers.

A pickle can only call what `find_class` hands it. It gets the stand-ins below for NumPy's names, which
build integer arrays from bytes, and nothing else. NumPy's own are not safe: they accept object pointers.

A Python integer in a list costs 40 bytes, so 100M tokens would take 4 GB. The unpickler asks for input as it
goes, and at those moments the rows that it has finished are moved into arrays and their lists emptied.
"""

import math
import os
import pickle
import re
import struct
from typing import IO, Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        if not re.fullmatch(r"[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds NumPy values of type {code}, which are not integers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: Any) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, by_column, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if by_column else "C").values


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    array = _Array()
    array.values = np.frombuffer(data, dtype.dtype, math.prod(shape)).reshape(shape, order=order)
    return array


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    # Protocols 0 to 2 spell bytes with these.
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading that could run code")
        stand_in: Any = _STAND_INS[key]
        return lambda *args: stand_in(*args)  # a pickle can set attributes on what it is handed


def _compact(row: list | tuple) -> np.ndarray | None:
    """The row as an array, or None if it holds anything but integers."""
    for code in "Hiq":
        try:
            return np.frombuffer(struct.pack(f"{len(row)}{code}", *row), code)  # quicker than np.array
        except struct.error:
            continue
    return None


class RowLoader:
    """Stands between the unpickler and the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # Looking through the memo takes time in proportion to the rows so far, so big files do it seldom.
        self._interval = max(1 << 18, os.fstat(file.fileno()).st_size // 64)
        self._due = self._interval
        self._arrays: dict[int, np.ndarray] = {}  # by the id of the emptied list, which the memo keeps alive
        self._seen = 1  # the memo's first object is the list of rows itself
        self.readline = file.readline
        self.peek = getattr(file, "peek")  # noqa: B009  (IO does not declare it)
        self._unpickler = _Unpickler(self)

    def read(self, size: int) -> bytes:
        self._due -= size
        if self._due <= 0:
            self._due = self._interval
            memo = list(self._unpickler.memo.copy().values())
            for row in memo[self._seen : -1]:  # the newest may be half-read
                if type(row) is list and row and (array := _compact(row)) is not None:
                    self._arrays[id(row)] = array
                    row.clear()
            self._seen = max(self._seen, len(memo) - 1)
        return self._file.read(size)

    def load(self) -> Any:
        """The pickled object, with each row that holds only integers as an array."""
        rows = self._unpickler.load()
        del self._unpickler  # it refers back to this object, and the cycle would keep the shard in memory
        if isinstance(rows, _Array):
            return rows.values
        return [self._array(row) for row in rows] if isinstance(rows, list | tuple) else rows

    def _array(self, row: Any) -> Any:
        if isinstance(row, _Array):
            return row.values
        if not isinstance(row, list | tuple) or (rest := _compact(row)) is None:
            return row
        if (moved := self._arrays.get(id(row))) is None:
            return rest
        return np.concatenate([moved, rest]) if row else moved  # a row of NumPy scalars is moved in parts
