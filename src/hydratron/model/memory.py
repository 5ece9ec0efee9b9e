"""How much memory a rank needs, worked out without building the model."""

import math
from dataclasses import dataclass

from hydratron.config.layout import Layout
from hydratron.model.architecture import Architecture
from hydratron.model.tensors import TensorSpec, tensor_specs


@dataclass(frozen=True)
class Footprint:
    """The settings that decide memory, beside the model and its layout."""

    seq_len: int
    bf16: bool
    zero: bool
    muon: bool
    recompute: bool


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
    sizes = {"weights": 0, "gradients": 0, "optimizer": 0}
    for spec in tensor_specs(arch):
        elements = local_elements(spec, arch, layout, pp_rank)
        replicas = layout.world // (layout.pp * (layout.ep if spec.is_expert else layout.tp))
        moments = 1 if footprint.muon and spec.is_hidden_matrix else 2
        sizes["weights"] += elements * (2 if footprint.bf16 else 4)
        sizes["gradients"] += elements * 4
        sizes["optimizer"] += elements * 4 * (moments + footprint.bf16) // (replicas if footprint.zero else 1)
    return sizes


def activation_bytes(
    arch: Architecture,
    layout: Layout,
    footprint: Footprint,
    micro_batch: int,
    micro_batches: int,
    pp_rank: int,
) -> int:
    """What autograd keeps at the peak of a step."""
    tp, top_k = layout.tp, arch.top_k
    stream = arch.hidden / (tp if layout.sequence_parallel else 1)
    queries, keys = arch.heads * arch.head_dim / tp, arch.kv_heads * arch.head_dim / tp
    attention = 4 * queries + 3 * keys + (queries + keys) * arch.qk_norm
    inner = arch.ffn * (4 if arch.gated else 2)
    mlp = top_k * (inner + 2 * arch.hidden) / tp if arch.experts else inner / tp
    layer = 4 * stream + attention + mlp
    depths = layout.stage_layers(arch.layers)[pp_rank :: layout.pp]
    # The schedule runs this many chunks forward before the first of them runs backward.
    ahead = (
        layout.pp - pp_rank
        if layout.vpp == 1
        else 2 * (layout.pp - pp_rank - 1) + (layout.vpp - 1) * layout.pp + 1
    )
    layers = min(ahead, micro_batches * layout.vpp) * sum(depths) / layout.vpp
    elements = layers * stream + layer if footprint.recompute else layers * layer
    if pp_rank == layout.pp - 1:
        elements += stream + arch.hidden
    return round(elements * micro_batch * footprint.seq_len / layout.cp * (2 if footprint.bf16 else 4))


def choose_micro_batch(
    arch: Architecture, layout: Layout, footprint: Footprint, global_batch: int, gpu_bytes: int | None
) -> int:
    """The largest that fits, up to the size beyond which a device gains nothing."""
    sizes = layout.micro_batches(global_batch)
    rows = global_batch // layout.dp

    def good(size: int) -> bool:
        if size * footprint.seq_len // layout.cp > (65536 if gpu_bytes else 2048):
            return False
        if layout.pp > 1 and rows // size < 4 * layout.pp:  # fewer would leave the pipeline mostly idle
            return False
        for pp_rank in range(layout.pp):
            activations = activation_bytes(arch, layout, footprint, size, rows // size, pp_rank)
            state = sum(state_bytes(arch, layout, footprint, pp_rank).values())
            if activations > (0.8 * gpu_bytes - state - 4e9 if gpu_bytes else 1e9):
                return False
        return True

    return max(filter(good, sizes), default=sizes[0])
