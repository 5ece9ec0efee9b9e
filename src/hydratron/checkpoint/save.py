"""Save in the background: training waits only for a copy into host memory.

With `zero` each rank writes the ranges that it updates, as rectangles of the whole tensors. Nothing is
gathered, and any layout can read the result.
"""

import io
import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hydratron.checkpoint.chunks import MASTER, TensorChunk, write_chunks
from hydratron.checkpoint.load import slot_chunks
from hydratron.checkpoint.retention import Retention
from hydratron.checkpoint.room import check_room, check_shared, explained
from hydratron.engine.ranks import Ranks
from hydratron.model.architecture import Architecture
from hydratron.model.tensors import tensor_specs
from hydratron.optim.slots import Slot
from hydratron.run import checkpoints
from hydratron.system import write_durably
from hydratron.waiting import announced

log = logging.getLogger(__name__)

CHUNK_HEADER_BYTES = 2000  # of torch's container, and of the index


class Saver:
    def __init__(
        self,
        retention: Retention,
        ranks: Ranks,
        slots: Sequence[Slot],
        arch: Architecture,
        model_files: Mapping[str, bytes],
    ) -> None:
        self._root, self._retention = retention.root, retention
        self._slots, self._model_files = slots, model_files
        # The writing thread needs a group of its own: its messages must not mix with the step's.
        self._ranks = replace(ranks, hosts=dist.new_group(backend="gloo", timeout=ranks.timeout))
        self._blobs = _extra_states(arch) if ranks.rank == 0 else {}
        self._copies: list[TensorChunk] = []
        self._work: Future[None] | None = None

    def check_room(self, saves: int, with_optimizer: bool) -> None:
        """Refuse a run whose `saves` checkpoints could not be written."""
        tensors = sum(chunk.data.nbytes + CHUNK_HEADER_BYTES for chunk in self._chunks(with_optimizer))
        own_bytes = tensors + sum(map(len, self._model_files.values()))
        check_room(self._retention, self._ranks, own_bytes, saves)

    def reserve(self) -> None:
        """Get the memory for background saves now and on the side: touching it first is the slow part."""
        pinned = self._ranks.device.type == "cuda"

        def allocate() -> None:
            for chunk in self._chunks(with_optimizer=True):
                data = torch.empty_like(chunk.data, device="cpu", pin_memory=pinned)
                # Through NumPy, as torch would take the training threads' cores.
                data.view(-1).view(torch.uint8).numpy().fill(0)
                self._copies.append(chunk._replace(data=data))

        self._then(allocate)

    def begin(self, step: int, background: bool) -> None:
        """Write the tensors: from a copy, which needs `reserve`, or else from where they are, and wait."""
        self.wait()
        chunks, copied = list(self._chunks(with_optimizer=step > 0)), None
        if background:
            for copy, chunk in zip(self._copies, chunks, strict=True):
                copy.data.copy_(chunk.data, non_blocking=True)
            chunks = self._copies
        if self._ranks.device.type == "cuda":
            copied = torch.cuda.Event(blocking=True)
            copied.record()

        def write() -> None:
            if copied:
                copied.synchronize()
            with explained(folder := checkpoints.step_folder(self._root, step), self._ranks.rank):
                write_chunks(checkpoints.partial_folder(folder), chunks, self._blobs, self._ranks.hosts)

        self._then(write)
        if not background:
            self.wait()

    def commit(self, state: dict[str, Any]) -> None:
        """Complete the checkpoint. `state` holds `step`, `run_id` and whatever else a resume needs."""
        self._then(lambda: self._complete(state))

    def prune(self, proven_step: int) -> None:
        """Apply retention, once the checkpoint that is being written is complete."""

        def apply() -> None:
            with explained(self._root, 0):
                self._retention.apply(proven_step)

        self._then(lambda: self._ranks.from_first(apply))

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._work and self._work.done():
            self.wait()

    def wait(self) -> None:
        work, self._work = self._work, None
        if work:
            with announced("writing a checkpoint"):
                work.result()

    def _then(self, action: Callable[[], None]) -> None:
        """Run after the earlier work, in a thread that, unlike an executor's, cannot hold up an exit."""
        earlier, outcome = self._work, Future[None]()

        def run() -> None:
            try:
                if self._ranks.device.type == "cuda":
                    torch.cuda.set_device(self._ranks.device)  # each thread starts on GPU 0
                if earlier:
                    earlier.result()
                action()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        self._work = outcome
        threading.Thread(target=run, name="checkpoint-writer", daemon=True).start()

    def _chunks(self, with_optimizer: bool) -> Iterator[TensorChunk]:
        for slot in self._slots:
            if slot.is_owner:
                yield from slot_chunks(slot, None, slot.weights)
                master = {MASTER: slot.main} if slot.has_master else {}
                for name, flat in (master | (slot.moments if with_optimizer else {})).items():
                    yield from slot_chunks(slot, name, flat)

    def _complete(self, state: dict[str, Any]) -> None:
        folder = checkpoints.step_folder(self._root, state["step"])
        partial, rank = checkpoints.partial_folder(folder), self._ranks.rank

        def finish_own_files() -> dict[str, str]:
            with explained(folder, rank):
                files = list(partial.glob(f"__{rank}_*.distcp"))
                if rank == 0:
                    files += [partial / ".metadata", *self._write_small_files(partial, state)]
                return checkpoints.checksums(partial, files)

        def publish() -> None:
            with explained(folder, rank):
                check_shared(partial, sums)
                checkpoints.publish(folder, sums)
                log.debug("saved %s", folder)

        sums = {
            name: value for part in self._ranks.together(finish_own_files) for name, value in part.items()
        }
        self._ranks.from_first(publish)

    def _write_small_files(self, partial: Path, state: dict[str, Any]) -> Iterator[Path]:
        files = {
            checkpoints.STATE: json.dumps({"format": checkpoints.FORMAT_VERSION, **state}, indent=1).encode(),
            # These two make it a checkpoint that Megatron's own loader opens.
            "metadata.json": json.dumps(
                {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
            ).encode(),
            "common.pt": _pickled({"iteration": state["step"], "checkpoint_version": 3.0}),
            **{f"{checkpoints.MODEL_FILES}/{name}": content for name, content in self._model_files.items()},
        }
        for name, content in files.items():
            write_durably(partial / name, content)
            yield partial / name


def _pickled(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _extra_states(arch: Architecture) -> dict[str, bytes]:
    """Megatron's linear layers each expect a slot for FP8 scales, empty though it is."""
    empty, blobs = _pickled([None]), {}
    for spec in tensor_specs(arch):
        for index in spec.indices() if spec.is_hidden_matrix else ():
            place = "_".join(".".join(map(str, numbers)) for numbers in (index, spec.stack))
            blobs[f"{spec.key.removesuffix('weight')}_extra_state/shard_{place}"] = empty
    return blobs
