"""Read and write rectangles of a distributed checkpoint's tensors, straight from and into their owners."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hydratron.errors import UserError
from hydratron.model.tensors import LAYERS, TensorSpec

MASTER = "fp32_param"


class TensorChunk(NamedTuple):
    """A rectangle of one of a checkpoint's tensors, and the memory that it is read into or written from."""

    key: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    data: torch.Tensor

    @property
    def place(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.data.shape)


def chunk_of(
    spec: TensorSpec, state: str | None, expert: tuple[int, ...], offsets: tuple[int, ...], data: torch.Tensor
) -> TensorChunk:
    """A rectangle of one layer's weights, or of one of their optimizer states."""
    index, stack = stack_place(spec, expert)
    return TensorChunk(
        state_key(spec, state), stack + spec.shape, index + offsets, data[(None,) * len(index)]
    )


def stack_place(spec: TensorSpec, expert: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The index in, and the shape of, the leading axes that a checkpoint adds: layers, then experts."""
    layer = (spec.layer or 0,) if spec.stacked else ()
    return layer + expert, tuple(size for size in (spec.stacked, spec.experts) if size)


def state_key(spec: TensorSpec, state: str | None) -> str:
    """As in Megatron, a tensor that only some layers have has the layer's number in its key."""
    key = spec.key
    if key.startswith(LAYERS) and not spec.stacked:
        key = f"{LAYERS}{spec.layer}.{key.removeprefix(LAYERS)}"
    return f"optimizer.state.{state}.{key}" if state else key


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, chunks: Sequence[TensorChunk], blobs: Mapping[str, bytes]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks, self._blobs = {(chunk.key, chunk.offsets): chunk for chunk in chunks}, blobs

    def create_local_plan(self) -> SavePlan:
        items = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self._blobs]
        for chunk in self._chunks.values():
            data = TensorWriteData(chunk.place, TensorProperties(chunk.data.dtype), torch.Size(chunk.whole))
            items.append(
                WriteItem(MetadataIndex(chunk.key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            )
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        index = write_item.index
        if index.offset is None:
            return io.BytesIO(self._blobs[index.fqn])
        return self._chunks[index.fqn, tuple(index.offset)].data


def write_chunks(folder: Path, chunks: Sequence[TensorChunk], blobs: Mapping[str, bytes], group: Any) -> None:
    """Collective. Each rank's file is durable when this returns, and one rank's failure is raised on all."""
    writer = dcp.FileSystemWriter(folder, sync_files=True, per_thread_copy_ahead=0)
    dcp.save({}, storage_writer=writer, planner=_SavePlanner(chunks, blobs), process_group=group)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: Mapping[str, list[TensorChunk]]) -> None:
        super().__init__()
        self._chunks = chunks

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        chunk = self._chunks[read_item.dest_index.fqn][read_item.dest_index.index or 0]
        return self.transform_tensor(read_item, chunk.data)


class _BlobPlanner(dcp.DefaultLoadPlanner):
    content = b""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.content = value.read()


class StoredTensors:
    """Each rank reads for itself, whichever layout wrote the checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self._tensors: dict[str, Any] = metadata.state_dict_metadata

    def most_precise(self, spec: TensorSpec) -> str | None:
        """The state that holds these weights in fp32, where the model's own are bf16."""
        return MASTER if state_key(spec, MASTER) in self._tensors else None

    def read_blob(self, key: str) -> bytes:
        index, none, planner = MetadataIndex(key), torch.Size([0]), _BlobPlanner()
        item = ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none)
        self._reader.read_data(LoadPlan([item]), planner).wait()
        return planner.content

    def read_into(self, chunks: Sequence[TensorChunk]) -> None:
        by_key = defaultdict(list)
        for chunk in chunks:
            by_key[chunk.key].append(chunk)
        items = []
        for key, wanted in by_key.items():
            saved = tuple(self._tensors[key].size) if key in self._tensors else None
            if saved != wanted[0].whole:
                found = f"has the shape {saved} for {key}, not {wanted[0].whole}" if saved else f"lacks {key}"
                raise UserError(f"the checkpoint {found}. Restore the code that it was trained with.")
            items += create_read_items_for_chunk_list(
                key, self._tensors[key], [each.place for each in wanted]
            )
        self._reader.read_data(LoadPlan(items), _LoadPlanner(by_key)).wait()
