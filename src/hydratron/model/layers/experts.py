"""The mixture of experts."""

from dataclasses import dataclass
from typing import Any

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.mlp import check_activation
from hydratron.model.tensors import TensorSpec, linear_tensors


@dataclass(frozen=True)
class Experts(Sublayer):
    """Gated MLPs, of which a router picks `top_k` for each token."""

    hidden: int
    width: int  # of one expert
    activation: str
    count: int
    top_k: int
    normalize_top_k: bool

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if not 1 <= self.top_k <= self.count:
            raise UserError(
                f"num_experts_per_tok={self.top_k} must be between 1 and the {self.count} experts"
            )

    def tensors(self) -> list[TensorSpec]:
        fc, hidden, width, count = "experts.experts.linear_fc", self.hidden, self.width, self.count
        return [
            *linear_tensors("router", "router", (count,), hidden, is_hidden_matrix=False),
            *linear_tensors(f"{fc}1", "expert_fc1", (width, width), hidden, experts=count),
            *linear_tensors(f"{fc}2", "expert_fc2", (hidden,), width, experts=count, init="residual"),
        ]

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        return Cost(
            flops=matrix_flops(self) + 6 * self.top_k * 3 * self.width * self.hidden,
            saved=self.top_k * (3 * self.width + 2 * self.hidden) / layout.tp,
            saved_fp32=(self.hidden + self.count + 8 * self.top_k) / layout.tp,  # by the router
            sent={"ep": 2 * self.top_k * self.hidden / layout.tp},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.experts import ExpertsModule

        return ExpertsModule(self, context)
