"""A mixture of experts that gives the same gradients on every layout."""

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from hydratron.model.kernels.mixture import expert_linear, in_order, mix
from hydratron.model.layers.experts import Experts
from hydratron.model.modules.blocks import MlpModule
from hydratron.model.modules.context import BuildContext, LayerInputs, Terms
from hydratron.model.modules.router import Router


class _LocalExperts(nn.Module):
    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        self.activation, self.activate = experts.activation, context.kernels.activate
        names = [f"experts.experts.linear_fc{n}" for n in (1, 2)]
        self.fc1, self.fc2 = (context.parameter(f"{name}.weight") for name in names)
        self.bias1, self.bias2 = (
            context.parameter(f"{name}.bias") if experts.bias else None for name in names
        )

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        inner = self.activate(expert_linear(x, self.fc1, self.bias1, counts), self.activation, True)
        return expert_linear(inner, self.fc2, self.bias2, counts)


class ExpertsModule(nn.Module):
    """Sends the tokens to their experts' ranks, and adds the shared expert's result."""

    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        self.count, self.ep = experts.count, context.layout.ep
        self.router, self.experts = Router(experts, context), _LocalExperts(experts, context)
        self.shared = MlpModule(experts.shared, context, "shared_experts.") if experts.shared else None
        self.shared_gate = context.linear("shared_gate") if experts.shared_gate else None

    def forward(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Terms]:
        gates, chosen, terms = self.router(x, inputs)
        out = mix(x, gates, chosen, self.count, self.experts if self.ep == 1 else self._on_other_ranks)
        if self.shared:
            shared = self.shared(x, inputs)
            out = out.addcmul(shared, self.shared_gate(x).sigmoid()) if self.shared_gate else out + shared
        return out, terms

    def _on_other_ranks(self, routed: Tensor, counts: Tensor) -> Tensor:
        group = mpu.get_expert_model_parallel_group()
        arriving = all_to_all(group, counts).view(self.ep, -1)
        # The one wait for the device in a step: collectives take their sizes from the host.
        sent, received = torch.stack([counts.view(self.ep, -1).sum(1), arriving.sum(1)]).tolist()
        slots = torch.repeat_interleave(arriving.flatten(), output_size=sum(received))
        tokens = all_to_all(group, routed, received, sent)
        outs = in_order(slots % arriving.shape[1], tokens, lambda each: self.experts(each, arriving.sum(0)))
        return all_to_all(group, outs, sent, received)
