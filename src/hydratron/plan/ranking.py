"""Which layouts fit on some GPUs, ranked by a rough model of a step's time.

The model only has to put layouts in a sensible order. Its constants are rules of thumb, not measurements.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hydratron.config.layout import Layout, Shape, possible_layouts
from hydratron.metrics.devices import Gpu
from hydratron.model.blueprint import Blueprint
from hydratron.model.layers import Cost
from hydratron.plan.memory import MOST_TOKENS, Footprint, layer_costs, stage_memory, state_bytes

PEAK_SHARE = 0.5  # of the published FLOP/s, in a large micro-batch
HALF_SPEED_ELEMENTS = 1 << 20  # a micro-batch with this many tokens x hidden size / tp runs at half of that
LINK_SHARE = 0.7  # of the published bandwidth
NETWORK_GB_PER_S = 25  # for each GPU, between nodes
EXPOSED_SYNC = 0.25  # the share of the gradient exchange that distributed.overlap does not hide


@dataclass(frozen=True)
class Cluster:
    """Some GPUs of one type."""

    gpu: Gpu
    count: int
    per_node: int

    def bytes_per_s(self, span: int) -> float:
        """Within a group that reaches over `span` consecutive ranks."""
        inside = self.count <= self.per_node or self.per_node % span == 0
        return LINK_SHARE * 1e9 * (self.gpu.link_gb_per_s if inside else NETWORK_GB_PER_S)


@dataclass(frozen=True)
class Option:
    """One way to run a job, and what it would cost."""

    layout: Layout
    footprint: Footprint
    micro_batch: int
    peak_bytes: int  # on the fullest rank
    seconds: float  # of a step


def ranked_options(
    arch: Blueprint, shape: Shape, footprint: Footprint, global_batch: int, cluster: Cluster
) -> list[Option]:
    """Each layout that fits, once, with its fastest micro-batch and choice of recomputation."""
    best = []
    for layout in possible_layouts(cluster.count, shape, global_batch, footprint.seq_len):
        sharded = replace(footprint, zero=layout.dp * layout.cp > 1)
        if options := list(_fitting(arch, layout, sharded, global_batch, cluster)):
            best.append(min(options, key=lambda option: option.seconds))
    return sorted(best, key=lambda option: (option.seconds, option.peak_bytes))


def _fitting(
    arch: Blueprint, layout: Layout, settings: Footprint, global_batch: int, cluster: Cluster
) -> Iterator[Option]:
    for footprint in (replace(settings, recompute=False), replace(settings, recompute=True)):
        for size in layout.micro_batches(global_batch):
            stages = stage_memory(arch, layout, footprint, global_batch, size, "cuda")
            if not all(stage.fits(cluster.gpu.memory_gb * 1e9) for stage in stages):
                break
            seconds = step_seconds(arch, layout, footprint, global_batch, size, cluster)
            yield Option(layout, footprint, size, max(map(sum, stages)), seconds)
            if size * footprint.seq_len // layout.cp >= MOST_TOKENS["cuda"]:
                break


def step_seconds(
    arch: Blueprint,
    layout: Layout,
    footprint: Footprint,
    global_batch: int,
    micro_batch: int,
    cluster: Cluster,
) -> float:
    """The slowest stage's time for each micro-batch, plus the pipeline's bubble and the gradient exchange."""
    tokens = micro_batch * footprint.seq_len / layout.cp
    peak = 1e12 * (cluster.gpu.bf16_tflops if footprint.bf16 else cluster.gpu.fp32_tflops)
    speed = PEAK_SHARE * peak / (1 + HALF_SPEED_ELEMENTS * layout.tp / (tokens * arch.hidden))
    head = arch.head_flops / layout.tp / speed
    # Backward computes twice as much as forward, and sends as much.
    layers = [
        (3 + footprint.recompute) / 3 * sum(cost.flops for cost in costs) / layout.tp / speed
        + (2 + footprint.recompute) * footprint.element_bytes * _traffic(costs, layout, cluster)
        for costs in layer_costs(arch, layout, footprint.seq_len, micro_batch)
    ]
    held = (layout.chunk_layers(len(layers), rank) for rank in range(layout.pp))
    stages = [sum(layers[number] for chunk in chunks for number in chunk) for chunks in held]
    stages[-1] += head
    handover = 2 * layout.vpp * arch.hidden / layout.tp * footprint.element_bytes * (layout.pp > 1)
    slowest = tokens * (max(stages) + handover / cluster.bytes_per_s(layout.world))
    turns = global_batch / layout.dp / micro_batch + (layout.pp - 1) / layout.vpp

    state, replicas = state_bytes(arch, layout, footprint, 0), layout.dp * layout.cp
    exchanged = (state["gradients"] + state["weights"]) * (1 - 1 / replicas)
    return turns * slowest + EXPOSED_SYNC * exchanged / cluster.bytes_per_s(layout.world // layout.pp)


def _traffic(costs: list[Cost], layout: Layout, cluster: Cluster) -> float:
    """Seconds that a layer's forward pass sends for, for each token and each byte of an element."""
    spans = {"tp": layout.tp, "cp": layout.tp * layout.cp, "ep": layout.ep}  # of consecutive ranks
    return sum(
        elements * (1 - 1 / getattr(layout, axis)) / cluster.bytes_per_s(spans[axis])
        for cost in costs
        for axis, elements in cost.sent.items()
    )
