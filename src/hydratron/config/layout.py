"""Which ways of splitting a job over ranks are possible, and which are nearest to one that is not."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt

from hydratron.config.schema import Config, ranks_needed
from hydratron.errors import UserError


class Shape(BaseModel):
    """The sizes that limit a layout, read from the fields of a transformers config."""

    model_config = ConfigDict(strict=True, frozen=True)

    hidden: PositiveInt = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    layers: PositiveInt = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    heads: PositiveInt = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    kv_heads: PositiveInt | None = Field(None, validation_alias="num_key_value_heads")
    ffn: PositiveInt | None = Field(None, validation_alias=AliasChoices("intermediate_size", "n_inner"))
    experts: int = Field(
        0, validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    # A model's layers add the rest, each with what it counts.
    widths: tuple[tuple[int, str], ...] = ()  # that tp must divide
    head_counts: tuple[tuple[int, str], ...] = ()  # that tp x cp must divide
    indivisible: str | None = None  # why only data parallelism works


@dataclass(frozen=True)
class Layout:
    """How a job is split over its ranks."""

    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.pp * self.cp)

    def stage_layers(self, layers: int) -> list[int]:
        """Layers in each pipeline stage. Leftovers avoid the last stage, which also computes the loss."""
        each, extra = divmod(layers, self.pp * self.vpp)
        return [each + (stage < extra) for stage in range(self.pp * self.vpp)]

    def micro_batches(self, global_batch: int) -> list[int]:
        """The micro-batch sizes that work, ascending. Interleaving takes them in groups of `pp`."""
        rows = global_batch // self.dp
        return [size for size in divisors(rows) if self.vpp == 1 or rows // size % self.pp == 0]

    def chunk_layers(self, layers: int, pp_rank: int) -> list[range]:
        """The layers of each chunk that a pipeline rank holds."""
        bounds = itertools.pairwise([0, *itertools.accumulate(self.stage_layers(layers))])
        return [range(*each) for each in bounds][pp_rank :: self.pp]

    @property
    def sequence_cuts(self) -> int:
        """Among how many tensor-parallel ranks the residual stream is cut."""
        return self.tp if self.sequence_parallel else 1

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in ("dp", "tp", "pp", "vpp", "cp", "ep")}

    def overrides(self) -> str:
        return " ".join(f"distributed.{axis}={size}" for axis, size in self.sizes.items() if axis != "dp")

    def __str__(self) -> str:
        return ", ".join(f"{axis} {size}" for axis, size in self.sizes.items() if size > 1) or "one rank"


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def problems(
    layout: Layout, shape: Shape, global_batch: int, micro_batch: int | None, seq_len: int | None
) -> Iterator[str]:
    tp, pp, vpp, cp, ep = layout.tp, layout.pp, layout.vpp, layout.cp, layout.ep
    cuts = [f"distributed.{axis}={size}" for axis, size in layout.sizes.items() if axis != "dp" and size > 1]
    if shape.indivisible and cuts:
        yield f"{cuts[0]} {shape.indivisible}"
        return
    for count, name in (shape.heads, "attention heads"), *shape.head_counts:
        if count % (tp * cp):
            yield f"tp x cp = {tp * cp} does not divide the model's {count} {name}"
    dense = [] if shape.experts else [(shape.ffn or 4 * shape.hidden, "MLP width")]
    if uneven := next((each for each in (*dense, *shape.widths) if each[0] % tp), None):
        yield f"distributed.tp={tp} does not divide the model's {uneven[1]} {uneven[0]}"
    if pp * vpp > shape.layers:
        yield f"pp x vpp = {pp * vpp} stages are more than the model's {shape.layers} layers"
    if vpp > 1 and pp == 1:
        yield "distributed.vpp interleaves a pipeline, so it needs distributed.pp above 1"
    if ep > 1 and not shape.experts:
        yield f"distributed.ep={ep} needs a mixture of experts, and this model is dense"
    elif shape.experts % ep:
        yield f"distributed.ep={ep} does not divide the model's {shape.experts} experts"
    if layout.sequence_parallel and tp == 1:
        yield "distributed.sequence_parallel needs distributed.tp above 1"
    if shape.experts and tp > 1 and not layout.sequence_parallel:
        yield "a mixture of experts with distributed.tp needs distributed.sequence_parallel"
    if seq_len and seq_len % (multiple := cp * layout.sequence_cuts):
        yield f"data.seq_len={seq_len} must be a multiple of {multiple} for context or sequence parallelism"
    if layout.world % (needed := ranks_needed(tp, pp, cp, ep)):
        yield f"this layout needs distributed.nproc={needed} or a multiple of it, not {layout.world}"
    elif global_batch % layout.dp:
        yield f"trainer.global_batch={global_batch} does not divide among {layout.dp} data-parallel ranks"
    elif not (sizes := layout.micro_batches(global_batch)):
        yield f"interleaving needs trainer.global_batch to be a multiple of dp x pp = {layout.dp * pp}"
    elif micro_batch and micro_batch not in sizes:
        yield f"trainer.micro_batch={micro_batch} does not fit a global batch of {global_batch}; {sizes} do"


def possible_layouts(world: int, shape: Shape, global_batch: int, seq_len: int | None) -> Iterator[Layout]:
    sizes = divisors(world)
    for tp, pp, cp, ep, vpp in itertools.product(sizes, sizes, sizes, sizes, (1, 2, 4)):
        layout = Layout(world, tp, pp, vpp, cp, ep, _wants_sequence_parallel(tp, cp, shape, seq_len))
        if not any(problems(layout, shape, global_batch, None, seq_len)):
            yield layout


def choose_layout(cfg: Config, shape: Shape, world: int, seq_len: int | None) -> Layout:
    """The layout that the config asks for, or an error with the nearest ones that work."""
    asked, batch = cfg.distributed, cfg.trainer.global_batch
    layout = Layout(world, asked.tp, asked.pp, asked.vpp, asked.cp, asked.ep, bool(asked.sequence_parallel))
    if asked.sequence_parallel is None:
        wanted = _wants_sequence_parallel(asked.tp, asked.cp, shape, seq_len)
        layout = replace(layout, sequence_parallel=wanted)
    found = list(problems(layout, shape, batch, cfg.trainer.micro_batch, seq_len))
    if not found:
        return layout

    def distance(other: Layout) -> float:
        return sum(abs(math.log(size / max(layout.sizes[axis], 1))) for axis, size in other.sizes.items())

    nearest = sorted(possible_layouts(world, shape, batch, seq_len), key=distance)[:3]
    if nearest and distance(nearest[0]):
        found.append(f"The nearest layouts that work on {world} rank{'s' * (world > 1)}:")
        found += [f"  {other.overrides()}" for other in nearest]
    raise UserError("\n".join(found))


def _wants_sequence_parallel(tp: int, cp: int, shape: Shape, seq_len: int | None) -> bool:
    return tp > 1 and (shape.experts > 0 or (seq_len or 0) % (tp * cp) == 0)
