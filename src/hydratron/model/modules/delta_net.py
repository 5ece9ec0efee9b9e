"""The gated delta net. Tensor and context parallelism both share out its key heads."""

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from hydratron.model.kernels.delta_rule import causal_conv, gated_delta_rule
from hydratron.model.kernels.elementwise import rms_norm
from hydratron.model.layers.delta_net import DeltaNet
from hydratron.model.modules.context import BuildContext, LayerInputs
from hydratron.model.modules.ulysses import heads_for_positions, of_own_heads, positions_for_heads

_L2_EPS = 1e-6


class DeltaNetModule(nn.Module):
    """Tensors are [positions, rows, key heads, ...] between the two linear layers."""

    def __init__(self, net: DeltaNet, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.activate = net, context.kernels.activate
        self.sequence_parallel = context.layout.sequence_parallel
        self.in_proj = context.linear("in_proj")
        self.conv, self.norm = context.parameter("conv1d.weight"), context.parameter("out_norm.weight")
        self.log_rate, self.dt_bias = context.parameter("A_log"), context.parameter("dt_bias")
        self.out_proj = context.linear("out_proj")

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        spec = self.spec
        per_key, keys = spec.value_heads // spec.heads, spec.key_dim
        values = per_key * spec.value_dim
        sizes = [2 * keys + values, values, per_key, per_key]
        mixed, gate, beta, dt = heads_for_positions(self.in_proj(x).unflatten(-1, (-1, sum(sizes)))).split(
            sizes, -1
        )

        positions = inputs.positions if inputs.document_lengths else None
        convolved = causal_conv(mixed.flatten(2), of_own_heads(self.conv), positions)
        q, k, v = (
            self.activate(convolved, spec.activation, False).view(mixed.shape).split([keys, keys, values], -1)
        )
        q, k = (
            rms_norm(part, x.new_full((keys,), scale, dtype=torch.float32), _L2_EPS / keys).unsqueeze(3)
            for part, scale in ((q, 1 / keys), (k, keys**-0.5))  # to a length of 1, and q to 1 / sqrt(keys)
        )
        log_rate, dt_bias = (
            of_own_heads(each).float().view(-1, per_key) for each in (self.log_rate, self.dt_bias)
        )
        log_decay = -log_rate.exp() * F.softplus(dt.float() + dt_bias)
        v, beta = v.unflatten(-1, (per_key, -1)), beta.float().sigmoid()
        out = gated_delta_rule(q, k, v, log_decay[..., None], beta[..., None], inputs.positions)

        # With sequence parallelism Megatron sums this gradient over the heads of all ranks.
        norm = self.norm if self.sequence_parallel else copy_to_tensor_model_parallel_region(self.norm)
        out = rms_norm(out, norm, spec.eps).flatten(3) * F.silu(gate)
        return self.out_proj(positions_for_heads(out).flatten(2))
