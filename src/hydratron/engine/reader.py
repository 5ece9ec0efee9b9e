"""A parallel `FileSystemReader.read_data`, for every distributed checkpoint that this process loads.

The stock method is serial, and `torch.load`s each whole chunk before it copies the wanted part. This one
parses only a chunk's header, then has threads read the wanted bytes straight into the target tensor.
Planners are not thread-safe, so only the calling thread talks to them.
"""

import ctypes
import functools
import io
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from hydratron.errors import UserError

log = logging.getLogger(__name__)

BLOCK_BYTES = 8 << 20
ITEMS_IN_FLIGHT = 64
PROGRESS_SECONDS = 5.0

Headers = dict[int, list[tuple[bytes, torch.Tensor]]]  # by the chunk's length


def install() -> None:
    stock = FileSystemReader.read_data
    if getattr(stock, "is_hydratron_patch", False):
        return

    @functools.wraps(stock)
    def read_data(self: FileSystemReader, plan: LoadPlan, planner: LoadPlanner) -> Any:
        plain: list[ReadItem] = []
        others: list[ReadItem] = []
        for item in plan.items:
            encoded = self.storage_data[item.storage_index].transform_descriptors
            local_tensor = item.type == LoadItemType.TENSOR and type(self.fs) is FileSystem and not encoded
            (plain if local_tensor else others).append(item)
        _read_tensors(self, plain, planner)
        return stock(self, replace(plan, items=others), planner)

    read_data.is_hydratron_patch = True  # type: ignore[attr-defined]
    FileSystemReader.read_data = read_data  # type: ignore[method-assign]


def max_workers() -> int:
    value = os.environ.get("MCORE_READER_MAX_WORKERS", "16")
    if not value.isdecimal() or int(value) < 1:
        raise UserError(f"MCORE_READER_MAX_WORKERS={value!r} is not a positive whole number")
    return int(value)


def progress_reporter(what: str, total_bytes: int) -> Callable[[int], None]:
    """A function to call with each batch of finished bytes. It is silent unless the work takes long."""
    done, last = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last
        done += count
        if time.monotonic() - last >= PROGRESS_SECONDS:
            last = time.monotonic()
            log.info("%s: %.0f%% of %.1f GB", what, 100 * done / max(total_bytes, 1), total_bytes / 1e9)

    return advance


def _read_tensors(reader: FileSystemReader, items: list[ReadItem], planner: LoadPlanner) -> None:
    def stored(item: ReadItem) -> Any:
        return reader.storage_data[item.storage_index]

    advance = progress_reporter("loading the checkpoint", sum(stored(item).length for item in items))
    pending: deque[tuple[ReadItem, torch.Tensor, list[Future[None]]]] = deque()

    def commit_until(left: int) -> None:
        while len(pending) > left:
            item, target, reads = pending.popleft()
            for read in reads:
                read.result()
            planner.commit_tensor(item, target)
            advance(stored(item).length)

    parsed: Headers = {}
    pool = ThreadPoolExecutor(max_workers(), thread_name_prefix="checkpoint-reader")
    try:
        for item in sorted(items, key=lambda item: (stored(item).relative_path, stored(item).offset)):
            path = Path(reader.path, stored(item).relative_path)
            source, start = _locate(path, stored(item).offset, stored(item).length, parsed)
            if source.shape != item.lengths:
                for axis, (first, count) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                    source = source.narrow(axis, first, count)
            target = planner.resolve_tensor(item).detach()
            if target.shape != source.shape:
                raise ValueError(f"{item.storage_index} holds {source.shape}, not {target.shape}")
            # Megatron's planner can have only one quantized tensor open, and those cannot be sliced.
            ordinary = type(target) is torch.Tensor
            blocks = _blocks(source, target) if ordinary else [(source, target)]
            pending.append(
                (item, target, [pool.submit(_read_block, path, start, *block) for block in blocks])
            )
            commit_until(ITEMS_IN_FLIGHT if ordinary else 0)
        commit_until(0)
    finally:
        pool.shutdown(cancel_futures=True)


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._at = descriptor, start, length, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._length)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: self._length - self._at]
        count = os.preadv(self._descriptor, [wanted], self._start + self._at)
        self._at += count
        return count


def _locate(path: Path, offset: int, length: int, parsed: Headers) -> tuple[torch.Tensor, int]:
    """A saved chunk as a tensor without data, and where in the file its storage begins."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        if os.fstat(descriptor).st_size < offset + length:
            raise EOFError(f"{path} is cut off")
        # Parsing takes longer than reading a small chunk, and every layer has the same header, byte for byte.
        for header, tensor in parsed.setdefault(length, []):
            if os.pread(descriptor, len(header), offset) == header:
                return tensor, offset + len(header)
        window: Any = _Window(descriptor, offset, length)
        tensor = torch.load(window, map_location="meta", weights_only=True).detach()
        header = os.pread(descriptor, tensor.untyped_storage()._checkpoint_offset, offset)
    parsed[length].append((header, tensor))
    return tensor, offset + len(header)


def _span(source: torch.Tensor) -> int:
    """Elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))


def _blocks(source: torch.Tensor, target: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cut a read into parts, so that threads share one large tensor and scratch memory stays small."""
    if source.numel() == 0:
        return
    if _span(source) * source.element_size() <= BLOCK_BYTES:
        yield source, target
        return
    axis = max(range(source.dim()), key=lambda axis: source.stride(axis) * (source.shape[axis] > 1))
    rows = max(1, BLOCK_BYTES // (source.stride(axis) * source.element_size()))
    for part in zip(source.split(rows, axis), target.split(rows, axis), strict=True):
        yield from _blocks(*part)


def _read_block(path: Path, storage_start: int, source: torch.Tensor, target: torch.Tensor) -> None:
    same_bytes = source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
    direct = same_bytes and target.is_cpu and type(target) is torch.Tensor
    buffer = target if direct else torch.empty(_span(source), dtype=source.dtype)
    with path.open("rb") as file:
        file.seek(storage_start + int(source.storage_offset()) * source.element_size())
        if file.readinto((ctypes.c_char * buffer.nbytes).from_address(buffer.data_ptr())) != buffer.nbytes:
            raise EOFError(f"{path} is cut off")
    if not direct:
        target.copy_(buffer.as_strided(source.shape, source.stride()))
