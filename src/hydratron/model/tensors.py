"""A model's tensors as a Megatron checkpoint holds them, and how they are cut.

This one table decides the checkpoint's keys, each rank's share, the initial weights, the mapping to and
from transformers and the matrices that Muon sees. So none of those can depend on the parallel layout.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family

LAYERS = "decoder.layers."


class RowSpan(NamedTuple):
    """Consecutive rows of a fused tensor that belong to one of its parts."""

    part: int
    part_row: int
    row: int
    rows: int


@dataclass(frozen=True)
class TensorSpec:
    role: str
    kind: str  # "weight" or "bias"
    key: str
    stack: tuple[int, ...]  # leading axes in a checkpoint: layers, then experts
    parts: tuple[int, ...]  # rows of each tensor that is fused into this one: queries, keys, values
    columns: tuple[int, ...]  # empty for a vector
    split: int | None = None  # the axis that tensor parallelism cuts
    groups: int | None = None  # query groups: the parts take turns this many times, and `tp` cuts between

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.parts), *self.columns

    @property
    def numel(self) -> int:
        return math.prod(self.stack + self.shape)

    @property
    def is_vocabulary(self) -> bool:
        return self.role in ("embedding", "output")

    @property
    def is_expert(self) -> bool:
        return len(self.stack) == 2

    @property
    def is_hidden_matrix(self) -> bool:
        """The matrices that Muon updates."""
        return bool(self.stack and self.columns) and self.role != "router"

    def indices(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.stack))

    def spans(self) -> Iterator[RowSpan]:
        row, groups = 0, self.groups or 1
        for group, (part, size) in itertools.product(range(groups), enumerate(self.parts)):
            rows = size // groups
            yield RowSpan(part, group * rows, row, rows)
            row += rows


def tensor_specs(arch: Architecture) -> list[TensorSpec]:
    specs: list[TensorSpec] = []
    hidden, layers = arch.hidden, (arch.layers,)

    def linear(
        role: str,
        module: str,
        parts: tuple[int, ...],
        columns: int,
        split: int | None,
        stack: tuple[int, ...] = layers,
        bias: bool = False,
        groups: int | None = None,
    ) -> None:
        specs.append(TensorSpec(role, "weight", f"{module}.weight", stack, parts, (columns,), split, groups))
        if bias:
            bias_split = 0 if split == 0 else None
            specs.append(TensorSpec(role, "bias", f"{module}.bias", stack, parts, (), bias_split, groups))

    def norm(role: str, prefix: str, size: int = hidden, stack: tuple[int, ...] = layers) -> None:
        for kind in ("weight",) if arch.rms_norm else ("weight", "bias"):
            specs.append(TensorSpec(role, kind, prefix + kind, stack, (size,), ()))

    linear("embedding", "embedding.word_embeddings", (arch.vocab,), hidden, 0, ())
    if arch.rope is None:
        linear("positions", "embedding.position_embeddings", (arch.max_positions,), hidden, None, ())

    attention, mlp = LAYERS + "self_attention.", LAYERS + "mlp."
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    norm("attention_norm", attention + "linear_qkv.layer_norm_")
    qkv = queries, keys, keys
    linear("qkv", attention + "linear_qkv", qkv, hidden, 0, bias=arch.qkv_bias, groups=arch.kv_heads)
    if arch.qk_norm:
        norm("q_norm", attention + "q_layernorm.", arch.head_dim)
        norm("k_norm", attention + "k_layernorm.", arch.head_dim)
    linear("proj", attention + "linear_proj", (hidden,), queries, 1, bias=arch.proj_bias)

    norm("mlp_norm", mlp + "linear_fc1.layer_norm_")
    gate_and_up = (arch.ffn,) * (1 + arch.gated)
    if arch.experts:
        experts = arch.layers, arch.experts
        linear("router", mlp + "router", (arch.experts,), hidden, None)
        linear("expert_fc1", mlp + "experts.experts.linear_fc1", gate_and_up, hidden, None, experts)
        linear("expert_fc2", mlp + "experts.experts.linear_fc2", (hidden,), arch.ffn, None, experts)
    else:
        linear("fc1", mlp + "linear_fc1", gate_and_up, hidden, 0, bias=arch.mlp_bias)
        linear("fc2", mlp + "linear_fc2", (hidden,), arch.ffn, 1, bias=arch.mlp_bias)

    norm("final_norm", "decoder.final_layernorm.", stack=())
    if not arch.tied:
        linear("output", "output_layer", (arch.vocab,), hidden, 0, ())
    return specs


def parameter_count(arch: Architecture) -> int:
    return sum(spec.numel for spec in tensor_specs(arch))


class NamedTensor(NamedTuple):
    """A tensor of a transformers model, and the spans of a fused tensor that it holds."""

    name: str
    shape: tuple[int, ...]  # before any transposing
    transposed: bool
    spans: list[RowSpan]


def named_tensors(family: Family, spec: TensorSpec, index: tuple[int, ...]) -> Iterator[NamedTensor]:
    """Where transformers keeps one layer's, or one expert's, copy of `spec`."""
    place = dict(zip(("layer", "expert"), index, strict=False))
    names = [f"{module.format(**place)}.{spec.kind}" for module in family.modules[spec.role]]
    transposed = spec.role in family.transposed and spec.kind == "weight"
    if len(names) == 1:  # all parts, one after the other
        spans = [
            span._replace(part_row=span.part_row + sum(spec.parts[: span.part])) for span in spec.spans()
        ]
        yield NamedTensor(names[0], spec.shape, transposed, spans)
        return
    for part, (name, rows) in enumerate(zip(names, spec.parts, strict=True)):
        yield NamedTensor(
            name, (rows, *spec.columns), transposed, [span for span in spec.spans() if span.part == part]
        )
