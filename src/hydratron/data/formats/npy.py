"""NumPy's .npy: a flat stream of token ids, or a table with one sample in each row."""

import math
import os
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO

import numpy as np

from hydratron.data.formats import Chunk, Format, Job, mapped_chunks
from hydratron.errors import UserError


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    label, npy = job.shard.label, np.lib.format
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = header(file)
    except (ValueError, TokenError) as error:
        raise UserError(f"{label} is not a .npy file ({error}). Write it with numpy.save.") from None
    size, offset = math.prod(shape), file.tell()
    if size == 0:
        return
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise UserError(
            f"{label} holds {dtype} of shape {shape}. Save integer token ids, flat or as [rows, tokens]."
        )
    row_length = shape[1] if len(shape) == 2 else None
    if (found := (file.seek(0, os.SEEK_END) - offset) // dtype.itemsize) < size:
        where = f"in row {found // row_length}" if row_length else f"at token {found}"
        raise UserError(f"{label} is cut off {where}: its header promises shape {shape}. Copy it again.")
    if by_column and row_length:
        table = np.memmap(file, dtype, "r", offset, shape, order="F")
        for start in range(0, len(table), 1024):
            yield Chunk(np.ravel(table[start : start + 1024]), row_length)
    else:
        yield from mapped_chunks(file, dtype, offset, size, row_length)


FORMAT = Format(read, {"tokens": (".npy",)}, shape="either")
