"""A model of native layers, whatever its family, and the table of tensors that follows from it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from hydratron.config.layout import Layout
from hydratron.model.blueprint import Blueprint
from hydratron.model.layers import Cost, Layer, Sublayer
from hydratron.model.naming import Naming, with_frozen
from hydratron.model.tensors import NamedTensor, TensorSpec

Rope = Mapping[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture(Blueprint):
    """An embedding, layers that may all differ, a norm and the output layer."""

    layers: tuple[Layer, ...]
    final_norm: Sublayer
    max_positions: int
    rope: Rope | None  # transformers' rope_parameters. None means learned positions.
    rotary_dim: int  # the head size that partial_rotary_factor is a share of
    init_std: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    frozen_id: int | None = None  # transformers gives the padding token's input embedding no gradient
    naming: Naming = field(default_factory=Naming)

    def changing(self, slot: str, **changes: Any) -> Self:
        """The same model with other settings in one slot of every layer."""
        return self.filling(slot, [replace(getattr(each, slot), **changes) for each in self.layers])

    def filling(self, slot: str, sublayers: list[Any]) -> Self:
        """The same model with other sublayers in one slot, one for each layer."""
        layers = (each._replace(**{slot: new}) for each, new in zip(self.layers, sublayers, strict=True))
        return replace(self, layers=tuple(layers))

    def sublayers(self) -> Iterator[tuple[int | None, str, Sublayer]]:
        """Each with its layer's number and its slot."""
        for number, layer in enumerate(self.layers):
            yield from ((number, slot, sublayer) for slot, sublayer in layer.slots().items())
        yield None, "final_norm", self.final_norm

    @property
    def ropes(self) -> Mapping[str | None, Rope]:
        """By the layer type that uses them, or under None if all layers use the same."""
        if self.rope is None:
            return {}
        return {None: self.rope} if "rope_type" in self.rope else self.rope  # type: ignore[return-value]

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        inner = [
            replace(spec, slot=slot, layer=number)
            for number, slot, sublayer in self.sublayers()
            for spec in sublayer.tensors()
        ]
        alike = Counter((spec.key, spec.shape, spec.experts) for spec in inner if spec.layer is not None)
        specs = []
        for spec in [*self._ends(), *inner]:
            everywhere = alike[spec.key, spec.shape, spec.experts] == self.depth
            spec = self.naming.named(replace(spec, stacked=self.depth * everywhere), self.tied)
            specs.append(with_frozen(spec, self.freeze))
        return specs

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def experts_per_token(self) -> int:
        return max(getattr(layer.mlp, "top_k", 0) for layer in self.layers)

    def layer_costs(self, layout: Layout, seq_len: int, micro_batch: int) -> list[list[Cost]]:
        distinct = {
            layer: [each.cost(layout, seq_len, micro_batch) for each in layer.slots().values()]
            for layer in set(self.layers)
        }
        return [distinct[layer] for layer in self.layers]

    def padded_vocab(self, tp: int) -> int:
        """Equal shards whose size suits tensor cores. The padding never affects a result."""
        return -(-self.vocab // (64 * tp)) * 64 * tp

    def stored_together(self) -> Iterator[list[NamedTensor]]:
        for spec in self.tensors:
            every = list(spec.named_tensors())
            yield from [every] if self.naming.stacks_experts else ([named] for named in every)

    def as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return self.with_stacked_experts(tensors) if self.naming.stacks_experts else tensors

    def _ends(self) -> Iterator[TensorSpec]:
        vocab, hidden = (self.vocab,), (self.hidden,)
        yield TensorSpec("embedding.word_embeddings.weight", vocab, hidden, split=0, role="embedding")
        if self.rope is None:
            yield TensorSpec(
                "embedding.position_embeddings.weight", (self.max_positions,), hidden, role="positions"
            )
        if not self.tied:
            yield TensorSpec("output_layer.weight", vocab, hidden, split=0, role="output")


def rotated_channels(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.get("partial_rotary_factor", 1))
