"""The mixture of experts."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.mlp import Mlp, check_activation
from hydratron.model.tensors import TensorSpec, linear_tensors

ROUTER_BIAS = "router_bias"


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's. Experts come from the best groups, and a bias steers the choice but not the gates."""

    groups: int
    top_groups: int
    scale: float


class ClampedSwiGlu(NamedTuple):
    """gpt-oss's activation, whose gate and up values take turns."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts(Sublayer):
    """Gated MLPs, of which a router picks `top_k` for each token."""

    hidden: int
    width: int  # of one expert
    activation: str | ClampedSwiGlu
    count: int
    top_k: int
    normalize_top_k: bool
    bias: bool = False  # in the router and in the experts
    sigmoid: SigmoidRouting | None = None  # without it, the router's scores are a softmax
    shared: Mlp | None = None  # an expert that takes every token
    shared_gate: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.activation, str):
            check_activation(self.activation)
        eligible = self.count
        if self.sigmoid:
            groups, top_groups, _ = self.sigmoid
            if not 1 <= (top_groups or 0) <= (groups or 0) <= self.count // 2 or self.count % groups:
                raise UserError(
                    f"n_group={groups} must cut the {self.count} experts into equal groups of two or more, "
                    f"and topk_group={top_groups} must be between 1 and n_group"
                )
            eligible = self.count // groups * top_groups
        if not 1 <= self.top_k <= eligible:
            raise UserError(f"num_experts_per_tok={self.top_k} must be between 1 and the {eligible} experts")

    def tensors(self) -> list[TensorSpec]:
        fc, hidden, width, count = "experts.experts.linear_fc", self.hidden, self.width, self.count
        gate_and_up = (width, width) if isinstance(self.activation, str) else (2 * width,)
        specs = [
            *linear_tensors("router", "router", (count,), hidden, self.bias, is_hidden_matrix=False),
            *linear_tensors(f"{fc}1", "expert_fc1", gate_and_up, hidden, self.bias, experts=count),
            *linear_tensors(
                f"{fc}2", "expert_fc2", (hidden,), width, self.bias, experts=count, init="residual"
            ),
        ]
        if self.sigmoid:  # bf16 would round away the differences between experts
            name = "router.e_score_correction_bias"
            specs.append(TensorSpec(name, (count,), init="zeros", role=ROUTER_BIAS, dtype="float32"))
        for spec in self.shared.tensors() if self.shared else ():
            specs.append(replace(spec, name=f"shared_experts.{spec.name}", role=f"shared_{spec.role}"))
        if self.shared_gate:
            specs += linear_tensors("shared_gate", "shared_gate", (1,), hidden, is_hidden_matrix=False)
        return specs

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        shared = self.shared.cost(layout, seq_len, micro_batch) if self.shared else Cost(0, 0)
        return Cost(
            flops=matrix_flops(self) + 6 * self.top_k * 3 * self.width * self.hidden,
            saved=self.top_k * (3 * self.width + 2 * self.hidden) / layout.tp + shared.saved,
            saved_fp32=(self.hidden + self.count + 8 * self.top_k) / layout.tp,  # by the router
            sent={"ep": 2 * self.top_k * self.hidden / layout.tp, **shared.sent},
        )

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.experts import ExpertsModule

        return ExpertsModule(self, context)
