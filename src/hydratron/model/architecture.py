"""A model as a sequence of layers, whatever its family, and the table of tensors that follows from it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from hydratron.config.layout import Layout
from hydratron.model.layers import Layer, Sublayer
from hydratron.model.naming import Naming, matching
from hydratron.model.tensors import NamedTensor, TensorSpec


@dataclass(frozen=True, eq=False)
class Architecture:
    """An embedding, layers that may all differ, a norm and the output layer."""

    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    final_norm: Sublayer
    max_positions: int
    rope: Mapping[str, Any] | None  # None means learned positions
    rotary_dim: int
    tied: bool
    init_std: float
    frozen_id: int | None = None  # transformers gives the padding token's input embedding no gradient
    naming: Naming = field(default_factory=Naming)
    freeze: tuple[str, ...] = ()  # globs over transformers' names

    def changing(self, slot: str, **changes: Any) -> Self:
        """The same model with other settings in one slot of every layer."""
        layers = (each._replace(**{slot: replace(getattr(each, slot), **changes)}) for each in self.layers)
        return replace(self, layers=tuple(layers))

    def sublayers(self) -> Iterator[tuple[int | None, str, Sublayer]]:
        """Each with its layer's number and its slot."""
        for number, layer in enumerate(self.layers):
            yield from ((number, slot, sublayer) for slot, sublayer in layer._asdict().items())
        yield None, "final_norm", self.final_norm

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
            everywhere = alike[spec.key, spec.shape, spec.experts] == len(self.layers)
            spec = self.naming.named(replace(spec, stacked=len(self.layers) * everywhere), self.tied)
            frozen = matching([*self.freeze, *spec.frozen_names], spec)
            specs.append(replace(spec, frozen_names=frozen))
        return specs

    @cached_property
    def named_tensors(self) -> dict[str, NamedTensor]:
        return {named.name: named for spec in self.tensors for named in spec.named_tensors()}

    @property
    def parameter_count(self) -> int:
        return sum(spec.numel for spec in self.tensors)

    def padded_vocab(self, tp: int) -> int:
        """Equal shards whose size suits tensor cores. The padding never affects a result."""
        return -(-self.vocab // (64 * tp)) * 64 * tp

    @property
    def head_flops(self) -> float:
        return 6 * self.hidden * self.vocab

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, counting only the attention scores that the causal mask keeps."""
        return self.head_flops + sum(each.cost(Layout(), seq_len, 1).flops for *_, each in self.sublayers())

    def _ends(self) -> Iterator[TensorSpec]:
        vocab, hidden = (self.vocab,), (self.hidden,)
        yield TensorSpec("embedding.word_embeddings.weight", vocab, hidden, split=0, role="embedding")
        if self.rope is None:
            yield TensorSpec(
                "embedding.position_embeddings.weight", (self.max_positions,), hidden, role="positions"
            )
        if not self.tied:
            yield TensorSpec("output_layer.weight", vocab, hidden, split=0, role="output")
