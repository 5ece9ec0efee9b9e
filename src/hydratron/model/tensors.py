"""One tensor of a model: its shape, how it is cut and first filled, and its names here and in transformers.

Checkpoints, each rank's share, the initial weights, import, export and the optimizers all work from this, so
none of them can depend on the parallel layout.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

LAYERS = "decoder.layers."
# What Megatron's checkpoints put before the tensors of each slot.
_PREFIXES = {
    "attention_norm": "self_attention.linear_qkv.layer_norm_",
    "attention": "self_attention.",
    "mlp_norm": "mlp.linear_fc1.layer_norm_",
    "mlp": "mlp.",
    "post_attention_norm": "post_self_attn_layernorm.",
    "post_mlp_norm": "post_mlp_layernorm.",
    "final_norm": "decoder.final_layernorm.",
    "ends": "",
    "module": "transformers.",  # transformers' own module, whose names are whole
}

# `residual` is `normal`, scaled down by the depth. `own` is whatever the module's constructor put there.
Init = Literal["normal", "residual", "ones", "zeros", "log_uniform", "own"]


class RowSpan(NamedTuple):
    """Consecutive rows of a fused tensor that belong to one of its parts."""

    part: int
    part_row: int
    row: int
    rows: int


class NamedTensor(NamedTuple):
    """A tensor as transformers names and shapes it, and the rows of a fused tensor that it holds."""

    name: str
    shape: tuple[int, ...]
    spec: "TensorSpec"
    expert: tuple[int, ...]  # its number, or empty
    spans: list[RowSpan]

    def as_rows(self, tensor: Any) -> Any:
        """A view of a tensor of this shape as [rows] or [rows, columns]."""
        return tensor.T if self.spec.transposed else tensor.view(-1, *self.spec.columns)


@dataclass(frozen=True)
class TensorSpec:
    """A vector or matrix of one sublayer, or the same matrix of all its experts."""

    name: str  # within its sublayer, as in "linear_qkv.weight"
    parts: tuple[int, ...]  # the rows of each tensor that is fused into this one, as queries, keys and values
    columns: tuple[int, ...] = ()  # empty for a vector
    init: Init = "normal"
    is_hidden_matrix: bool = False  # a layer's linear map, which is what Muon updates
    split: int | None = None  # the axis that tensor parallelism cuts
    query_groups: int | None = None  # the parts take turns this many times, and `tp` cuts between turns
    experts: int = 0
    role: str | None = None  # a key of `Family.modules`. Without one, `name` follows the slot's module.
    module_shape: tuple[int, ...] | None = None  # where the module's parameter is no vector or matrix
    dtype: str | None = None  # where it is not the model's precision

    # `Architecture.tensors` fills in the rest.
    slot: str = "ends"
    layer: int | None = None
    stacked: int = 0  # the layers that a checkpoint holds as one tensor, if every layer has this one
    names: tuple[str, ...] = ()  # in transformers' files, for each part or for all; "{expert}" is a number
    aliases: tuple[str, ...] = ()  # other names of all of it; first that of transformers' stack of experts
    transposed: bool = False  # transformers holds it as [inputs, outputs]
    frozen_names: frozenset[str] = frozenset()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one expert, in a mixture."""
        return sum(self.parts), *self.columns

    @property
    def numel(self) -> int:
        return math.prod(self.shape) * (self.experts or 1)

    @property
    def key(self) -> str:
        """Megatron's, without the layer's number."""
        return LAYERS * (self.layer is not None and self.slot != "module") + _PREFIXES[self.slot] + self.name

    @property
    def is_vocabulary(self) -> bool:
        return self.role in ("embedding", "output")

    @property
    def is_frozen(self) -> bool:
        """Whether all of it is."""
        return 0 < len(self.frozen_names) == len(set(self.names)) * (self.experts or 1)

    @property
    def expert_indices(self) -> list[tuple[int, ...]]:
        return [(number,) for number in range(self.experts)] if self.experts else [()]

    def spans(self) -> Iterator[RowSpan]:
        row, groups = 0, self.query_groups or 1
        for group, (part, size) in itertools.product(range(groups), enumerate(self.parts)):
            rows = size // groups
            yield RowSpan(part, group * rows, row, rows)
            row += rows

    def named_tensors(self, expert: tuple[int, ...] | None = None) -> Iterator[NamedTensor]:
        """Those of one expert, or by default of all."""
        names = self.names * len(self.parts) if len(self.names) == 1 else self.names
        for index, name in itertools.product(
            self.expert_indices if expert is None else [expert], dict.fromkeys(names)
        ):
            firsts, rows = {}, 0  # parts of one name lie one after the other in it
            for part in (part for part, each in enumerate(names) if each == name):
                firsts[part], rows = rows, rows + self.parts[part]
            spans = [
                span._replace(part_row=span.part_row + firsts[span.part])
                for span in self.spans()
                if span.part in firsts
            ]
            shape = (rows, *self.columns) if self.module_shape is None else self.module_shape
            name = name.replace("{expert}", str(*index))
            yield NamedTensor(name, shape[::-1] if self.transposed else shape, self, index, spans)


def linear_tensors(
    name: str, role: str, parts: tuple[int, ...], inputs: int, bias: bool = False, **options: Any
) -> list[TensorSpec]:
    """A linear layer's weight, and its bias if it has one."""
    options = {"is_hidden_matrix": True} | options
    weight = TensorSpec(f"{name}.weight", parts, (inputs,), role=role, **options)
    cuts: dict[str, Any] = {"split": 0, "query_groups": weight.query_groups} if weight.split == 0 else {}
    cuts["experts"] = weight.experts
    return [weight, *([TensorSpec(f"{name}.bias", parts, init="zeros", role=role, **cuts)] if bias else [])]
