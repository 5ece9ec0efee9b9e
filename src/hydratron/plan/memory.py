"""How much memory a rank needs, worked out without building the model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hydratron.config.layout import Layout
from hydratron.model.architecture import Architecture
from hydratron.model.limits import CHUNK_LOGITS, MUON_BATCH_ELEMENTS, WINDOW_QUERIES
from hydratron.model.tensors import TensorSpec, tensor_specs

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
    muon: bool
    recompute: bool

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
    arch: Architecture, layout: Layout, footprint: Footprint, global_batch: int, micro_batch: int, device: str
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


def local_elements(spec: TensorSpec, arch: Architecture, layout: Layout, pp_rank: int) -> int:
    """Elements of one tensor on each rank of a pipeline stage."""
    first, last = pp_rank == 0, pp_rank == layout.pp - 1
    if spec.stack:
        copies = sum(layout.stage_layers(arch.layers)[pp_rank :: layout.pp])
        copies *= arch.experts // layout.ep if spec.is_expert else 1
    elif spec.role in ("embedding", "positions"):
        copies = first or (last and arch.tied and spec.role == "embedding")
    else:
        copies = last
    rows = arch.padded_vocab(layout.tp) if spec.is_vocabulary else spec.shape[0]
    return copies * rows * math.prod(spec.columns) // (1 if spec.split is None else layout.tp)


def state_bytes(arch: Architecture, layout: Layout, footprint: Footprint, pp_rank: int) -> dict[str, int]:
    """Exact. With `zero` the optimizer's is the mean over replicas, and buffer alignment is left out."""
    elements, optimizer = 0, 0.0
    for spec in tensor_specs(arch):
        local = local_elements(spec, arch, layout, pp_rank)
        replicas = layout.world // (layout.pp * (layout.ep if spec.is_expert else layout.tp))
        moments = 1 if footprint.muon and spec.is_hidden_matrix else 2
        elements += local
        optimizer += local * 4 * (moments + footprint.bf16) / (replicas if footprint.zero else 1)
    weights = elements * footprint.element_bytes
    return {"weights": weights, "gradients": elements * 4, "optimizer": round(optimizer)}


def activation_bytes(
    arch: Architecture,
    layout: Layout,
    footprint: Footprint,
    micro_batch: int,
    micro_batches: int,
    pp_rank: int,
) -> int:
    """What autograd keeps at the peak of a step."""
    stream = _stream_width(arch, layout) * footprint.element_bytes
    layer = stream if footprint.recompute else _layer_bytes(arch, layout, footprint, micro_batch)
    per_token = layer * _layers_in_flight(arch, layout, micro_batches, pp_rank)
    if pp_rank == layout.pp - 1:  # the last norm's input, and the gradient that the loss works out at once
        per_token += stream + arch.hidden * footprint.element_bytes
    return round(per_token * micro_batch * footprint.seq_len / layout.cp)


def scratch_bytes(
    arch: Architecture, layout: Layout, footprint: Footprint, micro_batch: int, pp_rank: int, device: str
) -> int:
    """What lives only within one operation. The loss, a layer and Muon take turns, so the largest counts."""
    size, tokens = footprint.element_bytes, micro_batch * footprint.seq_len // layout.cp
    matrices = [spec for spec in tensor_specs(arch) if spec.is_hidden_matrix]
    widest = max(math.prod(spec.shape) for spec in matrices)
    local = widest * arch.experts // layout.ep if arch.experts else widest // layout.tp
    # A layer's gradients take about the room of its activations, and a weight's exists twice for a moment.
    layer = tokens * _layer_bytes(arch, layout, footprint, micro_batch)
    needs = [layer * (1 + footprint.recompute) + 2 * local * size]
    vocabulary = arch.padded_vocab(layout.tp) // layout.tp
    if pp_rank in (0, layout.pp - 1):
        logits = min(CHUNK_LOGITS[device], tokens * vocabulary) if pp_rank == layout.pp - 1 else 0
        # Logits, their gradient, and two fp32 copies within the softmax.
        needs.append(logits * (2 * size + 8) + (vocabulary + 2 * tokens) * arch.hidden * size)
    if footprint.muon:
        batch = max(local, min(MUON_BATCH_ELEMENTS, local * arch.layers // layout.pp))
        needs.append(batch * (1 if arch.experts else layout.tp) * (4 + 5 * size))
    return round(max(needs))


def _layers_in_flight(arch: Architecture, layout: Layout, micro_batches: int, pp_rank: int) -> int:
    """The most layers that have run forward and not yet backward, found by replaying the schedule."""
    pp, vpp, later_stages = layout.pp, layout.vpp, layout.pp - pp_rank - 1
    depths = layout.stage_layers(arch.layers)[pp_rank::pp]
    warm_up = later_stages if vpp == 1 else 2 * later_stages + (vpp - 1) * pp
    held = peak = 0
    for turn in range(min(micro_batches * vpp, warm_up + pp * vpp)):  # after that it repeats
        held += depths[turn // pp % vpp]
        peak = max(peak, held)
        if turn >= warm_up:
            held -= depths[-1 - (turn - warm_up) // pp % vpp]
    return peak


def _stream_width(arch: Architecture, layout: Layout) -> float:
    return arch.hidden / (layout.tp if layout.sequence_parallel else 1)


def _layer_bytes(arch: Architecture, layout: Layout, footprint: Footprint, micro_batch: int) -> float:
    """What one layer saves for each token."""
    tp, stream = layout.tp, _stream_width(arch, layout)
    queries, keys = arch.heads * arch.head_dim / tp, arch.kv_heads * arch.head_dim / tp
    fused = queries + 2 * keys
    if layout.cp > 1:  # attention gets copies from the other ranks, and sends its output back
        attention = 3 * queries + 2 * (queries if arch.kv_heads // tp % layout.cp else keys)
        attention += arch.qk_norm * fused
    else:  # the values keep the fused projection alive, beside the rotated queries and keys, and the output
        attention = fused + (queries + keys) * bool(arch.rope) + queries
    attention += arch.qk_norm * queries * (arch.kv_heads > tp)
    for window in arch.windows:
        if window and window < footprint.seq_len:  # the blocks' outputs are joined, and each has a mask
            mask = min(footprint.seq_len, window + WINDOW_QUERIES) * layout.cp / micro_batch
            attention += (queries * (layout.cp == 1) + mask) / arch.layers

    inner = arch.ffn * (3 if arch.gated else 2)
    in_fp32 = arch.heads / tp + 2  # the softmax's totals and the norms' scales
    if arch.experts:
        mlp = arch.top_k * (inner + 2 * arch.hidden) / tp
        in_fp32 += (arch.hidden + arch.experts + 8 * arch.top_k) / tp  # the router's input and choices
    else:
        mlp = stream + inner / tp
    return (3 * stream + attention + mlp) * footprint.element_bytes + 4 * in_fp32


def choose_micro_batch(
    arch: Architecture, layout: Layout, footprint: Footprint, global_batch: int, gpu_bytes: int | None
) -> int:
    """The largest that fits, up to the size beyond which a device gains nothing."""
    sizes = layout.micro_batches(global_batch)
    rows, device = global_batch // layout.dp, "cuda" if gpu_bytes else "cpu"

    def good(size: int) -> bool:
        tokens = size * footprint.seq_len // layout.cp
        copies = 1 if gpu_bytes else arch.top_k or 1  # each expert takes one, and a CPU's cache is small
        if tokens * copies > MOST_TOKENS[device]:
            return False
        if layout.pp > 1 and rows // size < 4 * layout.pp:  # fewer would leave the pipeline mostly idle
            return False
        stages = stage_memory(arch, layout, footprint, global_batch, size, device)
        if gpu_bytes:
            return all(stage.fits(gpu_bytes) for stage in stages)
        return all(stage.activations <= CPU_ACTIVATION_BYTES for stage in stages)

    return next(filter(good, reversed(sizes)), sizes[0])
