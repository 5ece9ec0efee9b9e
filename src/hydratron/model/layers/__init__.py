"""The parts of a layer, each described once: its tensors, its cost, and the module that computes it.

A description needs no torch, so `build` imports its module only when it is called.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hydratron.config.layout import Layout
from hydratron.model.tensors import TensorSpec

if TYPE_CHECKING:
    from hydratron.model.modules.context import BuildContext


class Cost(NamedTuple):
    """Of one token, for MFU and `hydratron plan`."""

    flops: float  # forward and backward, over all ranks
    saved: float  # elements that a rank keeps for the backward pass, in the model's precision
    saved_fp32: float = 0.0
    sent: Mapping[str, float] = {}  # elements that the forward pass exchanges, by "tp", "cp" or "ep"


class Sublayer(ABC):
    """An attention, an MLP or a norm."""

    @abstractmethod
    def tensors(self) -> list[TensorSpec]: ...

    @abstractmethod
    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost: ...

    @abstractmethod
    def build(self, context: "BuildContext") -> Any:
        """A module that maps `(x, inputs)` to a tensor like `x`, or to that and a dict of summed terms.

        `x` is [this rank's positions, rows, hidden], and `inputs` is a `LayerInputs`.
        """


BLOCKS = [(f"{name}_norm", name, f"post_{name}_norm") for name in ("attention", "mlp")]


class Layer(NamedTuple):
    """Two residual blocks, each with a norm before it, after it, or both. The fields are the slots."""

    attention_norm: Sublayer | None
    attention: Sublayer
    mlp_norm: Sublayer | None
    mlp: Sublayer
    post_attention_norm: Sublayer | None = None
    post_mlp_norm: Sublayer | None = None

    def slots(self) -> dict[str, Sublayer]:
        """Those that are filled, in the order in which they run."""
        order = (slot for block in BLOCKS for slot in block)
        return {slot: sublayer for slot in order if (sublayer := getattr(self, slot)) is not None}


def matrix_flops(sublayer: Sublayer) -> float:
    """Of the dense matrices: two for each weight going forward, and four going backward."""
    return 6 * sum(spec.numel for spec in sublayer.tensors() if spec.columns and not spec.experts)
