"""What the trainer knows of a model before it is built, whichever backend will compute it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hydratron.config.layout import Layout
from hydratron.model.layers import Cost
from hydratron.model.tensors import NamedTensor, TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Blueprint(ABC):
    """A model's tensors and costs."""

    vocab: int
    hidden: int
    tied: bool
    position_limit: int | None = None  # the longest row, where positions are learned or tabulated
    # The logits are cap * tanh(scale * output layer / cap).
    logit_scale: float = 1.0
    logit_cap: float | None = None
    freeze: tuple[str, ...] = ()  # globs over transformers' names

    @property
    @abstractmethod
    def tensors(self) -> list[TensorSpec]: ...

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @property
    @abstractmethod
    def experts_per_token(self) -> int:
        """0 in a dense model."""

    @abstractmethod
    def layer_costs(self, layout: Layout, seq_len: int, micro_batch: int) -> list[list[Cost]]:
        """Of the parts of each layer."""

    @abstractmethod
    def stored_together(self) -> Iterator[list[NamedTensor]]:
        """All tensors, in the smallest groups that `as_stored` can take."""

    @abstractmethod
    def as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """From some of `named_tensors` to what a transformers folder's files hold of them."""

    @cached_property
    def named_tensors(self) -> dict[str, NamedTensor]:
        return {named.name: named for spec in self.tensors for named in spec.named_tensors()}

    @property
    def parameter_count(self) -> int:
        return sum(spec.numel for spec in self.tensors)

    def padded_vocab(self, tp: int) -> int:
        return self.vocab

    @property
    def head_flops(self) -> float:
        return 6 * self.hidden * self.vocab

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, counting only the attention scores that the causal mask keeps."""
        layers = self.layer_costs(Layout(), seq_len, 1)
        return self.head_flops + sum(cost.flops for costs in layers for cost in costs)

    def with_stacked_experts(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Each expert's tensors give way to one tensor of all, as a loaded transformers model has them."""
        import torch

        others, stacks = {}, defaultdict[TensorSpec, list[Any]](list)
        for name, tensor in tensors.items():
            if (spec := self.named_tensors[name].spec).experts:
                stacks[spec].append(tensor)
            else:
                others[name] = tensor
        return others | {
            spec.aliases[0]: torch.cat(each).unflatten(0, (spec.experts, -1)) for spec, each in stacks.items()
        }
