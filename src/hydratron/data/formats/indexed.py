"""Megatron's indexed dataset: a .bin of tokens back to back, and an .idx that says where sequences lie."""

import os
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from hydratron.data.formats import Chunk, Format, Job, mapped_chunks
from hydratron.data.shard import Shard, open_shard
from hydratron.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_FIX = "Copy the .bin and .idx again, or rebuild them with Megatron's preprocess_data.py."


def _read_index(index: Shard, job: Job) -> tuple[np.dtype, np.ndarray]:
    """The tokens' dtype, and the token at which each document begins followed by the number of tokens."""
    with open_shard(index, job.folder) as file:
        data = file.read()
    try:
        magic, version, code, count, documents = _HEADER.unpack_from(data)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
            raise UserError(f"{index.label} is not a Megatron index of integer token ids. {_FIX}")
        lengths = np.frombuffer(data, "<i4", count, _HEADER.size)
        pointers = np.frombuffer(data, "<i8", count, _HEADER.size + 4 * count)
        firsts = np.frombuffer(data, "<i8", documents, _HEADER.size + 12 * count)
        bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        starts = bounds[firsts[firsts < count]]
    except (struct.error, ValueError, OverflowError, IndexError):
        raise UserError(f"{index.label} is cut off or damaged. {_FIX}") from None
    dtype = np.dtype(_DTYPES[code])
    if (wrong := np.flatnonzero((pointers != bounds[:-1] * dtype.itemsize) | (lengths < 0))).size:
        raise UserError(f"{index.label}, sequence {wrong[0]}: it does not follow the one before. {_FIX}")
    return dtype, np.append(starts, bounds[-1])


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    assert job.shard.companion is not None
    dtype, bounds = _read_index(job.shard.companion, job)
    starts, size = bounds[:-1], int(bounds[-1])
    found, expected = file.seek(0, os.SEEK_END), size * dtype.itemsize
    if found != expected:
        document = np.searchsorted(starts, found // dtype.itemsize, "right") - 1
        problem = f"is cut off in document {document}" if found < expected else "does not match its index"
        raise UserError(f"{job.shard.label} {problem}: it has {found} bytes, not {expected}. {_FIX}")
    done = 0
    for chunk in mapped_chunks(file, dtype, 0, size):
        low, high = np.searchsorted(starts, [done, done + len(chunk.tokens)])
        yield replace(chunk, starts=starts[low:high] - done, numbers=np.arange(low, high))
        done += len(chunk.tokens)


FORMAT = Format(read, {"tokens": (".bin",)}, shape="stream", documents=True, companion_suffix=".idx")
