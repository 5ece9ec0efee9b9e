"""Save in the background: training waits only for a copy into host memory.

With `zero` each rank writes the ranges that it updates, as rectangles of the whole tensors. Nothing is
gathered, and any layout can read the result.
"""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hydratron.checkpoint.chunks import TensorChunk, stack_place, state_key, write_chunks
from hydratron.checkpoint.retention import Retention
from hydratron.checkpoint.room import check_room, check_shared, explained
from hydratron.checkpoint.state import TrainState, pickled
from hydratron.model.blueprint import Blueprint
from hydratron.run import checkpoints
from hydratron.system import write_durably
from hydratron.waiting import announced

log = logging.getLogger(__name__)

CHUNK_HEADER_BYTES = 2000  # of torch's container, and of the index


class Saver:
    """Writes checkpoints one after another, in a thread."""

    def __init__(self, retention: Retention, state: TrainState, model_files: Mapping[str, bytes]) -> None:
        self._root, self._retention = retention.root, retention
        self._state, self._model_files, ranks = state, model_files, state.ranks
        # The writing thread needs a group of its own: its messages must not mix with the step's.
        self._ranks = replace(ranks, hosts=dist.new_group(backend="gloo", timeout=ranks.timeout))
        self._blobs = _extra_states(state.weights.arch) if ranks.rank == 0 else {}
        self._index: dict[str, Any] = {}  # of the blobs that `begin` wrote
        self._copies: list[TensorChunk] = []
        self._work: Future[None] | None = None

    def check_room(self, saves: int, with_optimizer: bool) -> None:
        """Refuse a run whose `saves` checkpoints could not be written."""
        tensors = sum(chunk.data.nbytes + CHUNK_HEADER_BYTES for chunk in self._state.tensors(with_optimizer))
        blobs, _ = self._state.objects()
        own_bytes = tensors + sum(map(len, [*self._model_files.values(), *blobs.values()]))
        check_room(self._retention, self._ranks, own_bytes, saves)

    def reserve(self) -> None:
        """Get the memory for background saves now and on the side: touching it first is the slow part."""
        pinned = self._ranks.device.type == "cuda"

        def allocate() -> None:
            for chunk in self._state.tensors(with_optimizer=True):
                data = torch.empty_like(chunk.data, device="cpu", pin_memory=pinned)
                # Through NumPy, as torch would take the training threads' cores.
                data.view(-1).view(torch.uint8).numpy().fill(0)
                self._copies.append(chunk._replace(data=data))

        self._then(allocate)

    def begin(self, step: int, background: bool) -> None:
        """Write the tensors: from a copy, which needs `reserve`, or else from where they are, and wait."""
        self.wait()
        chunks, copied = list(self._state.tensors(with_optimizer=step > 0)), None
        blobs, self._index = self._state.objects()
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
                write_chunks(
                    checkpoints.partial_folder(folder), chunks, self._blobs | blobs, self._ranks.hosts
                )

        self._then(write)
        if not background:
            self.wait()

    def commit(self, state: dict[str, Any]) -> None:
        """Complete the checkpoint. `state` holds `step`, `run_id` and whatever else a resume needs."""
        self._then(partial(self._complete, state | self._index))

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

    def _complete(self, state: dict[str, Any]) -> None:
        folder = checkpoints.step_folder(self._root, state["step"])
        draft, rank = checkpoints.partial_folder(folder), self._ranks.rank

        def finish_own_files() -> dict[str, str]:
            with explained(folder, rank):
                files = list(draft.glob(f"__{rank}_*.distcp"))
                if rank == 0:
                    files += [draft / ".metadata", *self._write_small_files(draft, state)]
                return checkpoints.checksums(draft, files)

        def publish() -> None:
            with explained(folder, rank):
                check_shared(draft, sums)
                checkpoints.publish(folder, sums)
                log.debug("saved %s", folder)

        sums = {
            name: value for part in self._ranks.together(finish_own_files) for name, value in part.items()
        }
        self._ranks.from_first(publish)

    def _write_small_files(self, draft: Path, state: dict[str, Any]) -> Iterator[Path]:
        files = {
            checkpoints.STATE: json.dumps({"format": checkpoints.FORMAT_VERSION, **state}, indent=1).encode(),
            # These two make it a checkpoint that Megatron's own loader opens.
            "metadata.json": json.dumps(
                {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
            ).encode(),
            "common.pt": pickled({"iteration": state["step"], "checkpoint_version": 3.0}),
            **{f"{checkpoints.MODEL_FILES}/{name}": content for name, content in self._model_files.items()},
        }
        for name, content in files.items():
            write_durably(draft / name, content)
            yield draft / name


def _extra_states(arch: Blueprint) -> dict[str, bytes]:
    """Megatron's linear layers each expect a slot for FP8 scales, empty though it is."""
    empty, blobs = pickled([None]), {}
    for spec in (spec for spec in arch.tensors if spec.is_hidden_matrix and spec.role):
        for expert in spec.expert_indices:
            axes = (
                each or (default,) for each, default in zip(stack_place(spec, expert), (0, 1), strict=True)
            )
            place = "_".join(".".join(map(str, numbers)) for numbers in axes)
            blobs[f"{state_key(spec, None).removesuffix('weight')}_extra_state/shard_{place}"] = empty
    return blobs
