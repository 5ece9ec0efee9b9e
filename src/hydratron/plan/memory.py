"""How much memory a rank needs, worked out without building the model."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.model.blueprint import Blueprint
from hydratron.model.layers import Cost
from hydratron.model.limits import CHUNK_LOGITS, MUON_BATCH_ELEMENTS
from hydratron.model.tensors import TensorSpec

# What a GPU must keep free: the allocator fragments, and CUDA and NCCL have buffers of their own.
FREE_SHARE, FREE_BYTES = 0.1, 2e9
CPU_ACTIVATION_BYTES = 1e9
# A larger micro-batch is no faster.
MOST_TOKENS = {"cpu": 2048, "cuda": 65536}


@dataclass(frozen=True)
class Footprint:
    """The settings that decide memory, beside the model and its layout."""

    seq_len: int
    bf16: bool
    zero: bool
    optimizer: str
    recompute: bool

    @classmethod
    def of(cls, cfg: Config, seq_len: int, precision: str) -> Self:
        return cls(seq_len, precision == "bf16", cfg.distributed.zero, cfg.optim.kind, cfg.trainer.recompute)

    def states(self, spec: TensorSpec) -> int:
        """fp32 values for each element. A torch optimizer is taken to have two, beside its copies."""
        return {"muon": 1 if spec.is_hidden_matrix else 2, "torch": 4}.get(self.optimizer, 2)

    @property
    def element_bytes(self) -> int:
        return 2 if self.bf16 else 4


class Memory(NamedTuple):
    """Bytes on one rank, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    scratch: int

    def fits(self, gpu_bytes: float) -> bool:
        return sum(self) <= usable_bytes(gpu_bytes)


def usable_bytes(gpu_bytes: float) -> float:
    return (1 - FREE_SHARE) * gpu_bytes - FREE_BYTES


def stage_memory(
    arch: Blueprint, layout: Layout, footprint: Footprint, global_batch: int, micro_batch: int, device: str
) -> list[Memory]:
    """For a rank of each pipeline stage."""
    micro_batches = global_batch // layout.dp // micro_batch
    return [
        Memory(
            **state_bytes(arch, layout, footprint, pp_rank),
            activations=activation_bytes(arch, layout, footprint, micro_batch, micro_batches, pp_rank),
            scratch=scratch_bytes(arch, layout, footprint, micro_batch, pp_rank, device),
        )
        for pp_rank in range(layout.pp)
    ]


def local_elements(spec: TensorSpec, arch: Blueprint, layout: Layout) -> int:
    """Of one tensor, on a rank that holds a part of it."""
    rows = arch.padded_vocab(layout.tp) if spec.is_vocabulary else spec.shape[0]
    return (
        (spec.experts // layout.ep or 1)
        * rows
        * math.prod(spec.columns)
        // (1 if spec.split is None else layout.tp)
    )


@lru_cache(1024)
def _stage_tensors(arch: Blueprint, layout: Layout, pp_rank: int) -> list[tuple[TensorSpec, int]]:
    """Each with its elements on a rank."""
    layers = {number for chunk in layout.chunk_layers(arch.depth, pp_rank) for number in chunk}
    first, last = pp_rank == 0, pp_rank == layout.pp - 1
    ends = {"embedding": first or (last and arch.tied), "positions": first}
    return [
        (spec, local_elements(spec, arch, layout))
        for spec in arch.tensors
        if (ends.get(spec.role or "", last) if spec.layer is None else spec.layer in layers)
    ]


@lru_cache(1024)
def state_bytes(arch: Blueprint, layout: Layout, footprint: Footprint, pp_rank: int) -> dict[str, int]:
    """Exact. With `zero` the optimizer's is the mean over replicas, and buffer alignment is left out."""
    elements, trained, optimizer = 0, 0, 0.0
    for spec, local in _stage_tensors(arch, layout, pp_rank):
        elements += local
        if not spec.is_frozen:
            replicas = layout.world // (layout.pp * (layout.ep if spec.experts else layout.tp))
            trained += local
            optimizer += (
                local * 4 * (footprint.states(spec) + footprint.bf16) / (replicas if footprint.zero else 1)
            )
    return {
        "weights": elements * footprint.element_bytes,
        "gradients": trained * 4,
        "optimizer": round(optimizer),
    }


def activation_bytes(
    arch: Blueprint,
    layout: Layout,
    footprint: Footprint,
    micro_batch: int,
    micro_batches: int,
    pp_rank: int,
) -> int:
    """What autograd keeps at the peak of a step."""
    stream = arch.hidden / layout.sequence_cuts * footprint.element_bytes
    kept = [
        stream if footprint.recompute else each for each in _layer_bytes(arch, layout, footprint, micro_batch)
    ]
    chunks = [sum(kept[number] for number in chunk) for chunk in layout.chunk_layers(len(kept), pp_rank)]
    per_token = _most_in_flight(chunks, layout, micro_batches, pp_rank)
    if pp_rank == layout.pp - 1:  # the last norm's input, and the gradient that the loss works out at once
        per_token += stream + arch.hidden * footprint.element_bytes
    return round(per_token * micro_batch * footprint.seq_len / layout.cp)


def scratch_bytes(
    arch: Blueprint, layout: Layout, footprint: Footprint, micro_batch: int, pp_rank: int, device: str
) -> int:
    """What lives only within one operation. The loss, a layer and Muon take turns, so the largest counts."""
    size, tokens = footprint.element_bytes, micro_batch * footprint.seq_len // layout.cp
    matrices = (each for each in _stage_tensors(arch, layout, pp_rank) if each[0].is_hidden_matrix)
    widest, local = max(matrices, key=lambda each: each[1], default=(arch.tensors[0], 0))
    # A layer's gradients take about the room of its activations, and a weight's exists twice for a moment.
    layer = tokens * max(_layer_bytes(arch, layout, footprint, micro_batch))
    needs = [layer * (1 + footprint.recompute) + 2 * local * size]
    vocabulary = arch.padded_vocab(layout.tp) // layout.tp
    if pp_rank in (0, layout.pp - 1):
        logits = min(CHUNK_LOGITS[device], tokens * vocabulary) if pp_rank == layout.pp - 1 else 0
        # Logits, their gradient, and two fp32 copies within the softmax.
        needs.append(logits * (2 * size + 8) + (vocabulary + 2 * tokens) * arch.hidden * size)
    if footprint.optimizer == "muon":
        batch = max(local, min(MUON_BATCH_ELEMENTS, local * arch.depth // layout.pp))
        needs.append(batch * (1 if widest.split is None else layout.tp) * (4 + 5 * size))
    return round(max(needs))


def _most_in_flight(chunks: list[float], layout: Layout, micro_batches: int, pp_rank: int) -> float:
    """The peak of what has run forward and not yet backward, found by replaying the 1F1B schedule."""
    pp, vpp, later_stages = layout.pp, layout.vpp, layout.pp - pp_rank - 1
    warm_up = later_stages if vpp == 1 else 2 * later_stages + (vpp - 1) * pp
    held = peak = 0.0
    for turn in range(min(micro_batches * vpp, warm_up + pp * vpp)):  # after that it repeats
        held += chunks[turn // pp % vpp]
        peak = max(peak, held)
        if turn >= warm_up:
            held -= chunks[-1 - (turn - warm_up) // pp % vpp]
    return peak


@lru_cache(1024)
def layer_costs(arch: Blueprint, layout: Layout, seq_len: int, micro_batch: int) -> list[list[Cost]]:
    return arch.layer_costs(layout, seq_len, micro_batch)


@lru_cache(1024)
def _layer_bytes(arch: Blueprint, layout: Layout, footprint: Footprint, micro_batch: int) -> list[float]:
    """What each layer saves for a token."""
    return [
        sum(cost.saved * footprint.element_bytes + 4 * cost.saved_fp32 for cost in costs)
        for costs in layer_costs(arch, layout, footprint.seq_len, micro_batch)
    ]


def choose_micro_batch(
    arch: Blueprint, layout: Layout, footprint: Footprint, global_batch: int, gpu_bytes: int | None
) -> int:
    """The largest that fits, up to the size beyond which a device gains nothing."""
    sizes = layout.micro_batches(global_batch)
    rows, device = global_batch // layout.dp, "cuda" if gpu_bytes else "cpu"

    def good(size: int) -> bool:
        tokens = size * footprint.seq_len // layout.cp
        copies = (
            1 if gpu_bytes else max(1, arch.experts_per_token)
        )  # each expert takes one, and a CPU's cache is small
        if tokens * copies > MOST_TOKENS[device]:
            return False
        if layout.pp > 1 and rows // size < 4 * layout.pp:  # fewer would leave the pipeline mostly idle
            return False
        stages = stage_memory(arch, layout, footprint, global_batch, size, device)
        if gpu_bytes:
            return all(stage.fits(gpu_bytes) for stage in stages)
        return all(stage.activations <= CPU_ACTIVATION_BYTES for stage in stages)

    return next(filter(good, reversed(sizes)), sizes[0])
