"""Megatron's optimizer wrappers around our update rules.

The wrappers keep the fp32 master weights, shard them under `zero` and gather the results. Their own
`step` reads the gradient norm on the host, so the norm, clipping and skipping are done here on the device.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from hydratron.config.optim import OptimConfig
from hydratron.engine import cpu
from hydratron.errors import UserError
from hydratron.model.parallel import ParallelModel
from hydratron.model.shards import ParamShard
from hydratron.optim.adamw import AdamW
from hydratron.optim.groups import ParamGroups
from hydratron.optim.guard import UpdateGuard
from hydratron.optim.muon import Muon
from hydratron.optim.router_balance import RouterBalance
from hydratron.optim.rule import Claim, Update, UpdateRule, check_elementwise
from hydratron.optim.torch_rule import TorchRule

# torch's CPU norm adds up in fp32 and drifts on long vectors.
NORM_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 30}
BUILT_IN: dict[str, Callable[[OptimConfig], UpdateRule]] = {"adamw": AdamW, "muon": Muon, "torch": TorchRule}


class Optimizer:
    """Gives each trained tensor to the first rule that claims it: the user's, `optim.kind`, then AdamW."""

    def __init__(self, cfg: OptimConfig, model: ParallelModel, spike_factor: float | None) -> None:
        self._clip, weights, chunks = cfg.clip, model.weights, model.chunks
        zero = chunks[0].ddp_config.use_distributed_optimizer
        config = OptimizerConfig(
            lr=cfg.lr,
            bf16=model.dtype == torch.bfloat16,
            params_dtype=model.dtype,
            use_distributed_optimizer=zero,
        )
        with cpu.constructing():
            self.megatron = get_megatron_optimizer(config=config, model_chunks=list(chunks))
        wrappers = getattr(self.megatron, "chained_optimizers", [self.megatron])
        for wrapper in wrappers:  # our rules have run by the time that it would
            wrapper.optimizer = SimpleNamespace(param_groups=[], step=lambda: None)
        for shard in weights.shards:
            _share_out(shard, wrappers if zero else [])
        self.guard = UpdateGuard(spike_factor, model.device)

        groups, size = ParamGroups(cfg, weights.arch), NORM_ELEMENTS[model.device.type]
        buffers = [each for chunk in chunks for each in chunk.buffers + chunk.expert_parallel_buffers if zero]
        unclaimed = [spec for spec in weights.arch.tensors if not spec.is_frozen]
        self.rules: list[UpdateRule] = []
        self._norm_parts = [torch.zeros(1, device=model.device)]  # a rank may own nothing
        for rule in _rules(cfg, model):
            if not (specs := list(filter(rule.claims, unclaimed))):
                continue
            shards = [
                shard for spec in specs for shard in weights.shards_of(spec) if shard.stop and shard.tiles
            ]
            segments = []
            for shard in shards:
                shard.moments = {name: torch.zeros_like(shard.precise) for name in rule.moments}
                segments += (own := groups.segments(shard))
                if shard.is_owner and not isinstance(rule, RouterBalance):
                    self._norm_parts += [part for each in own for part in each.grad.split(size)]
            rule.attach(Claim(specs, shards, segments, groups.settings, weights, buffers, model.layout, zero))
            self.rules.append(rule)
            unclaimed = [spec for spec in unclaimed if not rule.claims(spec)]
        # A checkpoint can hold a moment of all layers as one tensor only if all of them have it.
        self.layers_are_alike = not cfg.rule and not any(spec.is_frozen for spec in weights.arch.tensors)

    def squared_grad_norm(self) -> Tensor:
        """This rank's share; the shares of all ranks add up."""
        return torch.stack(torch._foreach_norm(self._norm_parts)).double().square().sum()

    @torch.no_grad()
    def step(self, lr_factor: float, loss: Tensor, grad_norm: Tensor, tokens: Tensor) -> None:
        """The gradients are still sums over `tokens`, while `loss` and `grad_norm` are per token."""
        skip = self.guard.should_skip(loss, grad_norm)
        divisor = tokens * (grad_norm / self._clip).clamp(min=1) if self._clip else tokens
        update = Update(lr_factor, divisor.float(), skip, self.guard.updates)
        for rule in self.rules:
            rule.step(update)
        self.megatron.step_with_ready_grads()  # copies the master weights to the model, and gathers them
        self.guard.count(skip)


def _rules(cfg: OptimConfig, model: ParallelModel) -> list[UpdateRule]:
    rules = [BUILT_IN[kind](cfg) for kind in dict.fromkeys([cfg.kind, "adamw"])]
    balance = RouterBalance(model.router_bias_rate)
    if cfg.rule is None:
        return [balance, *rules]
    rule, name = cfg.rule.build(), cfg.rule.target
    if not isinstance(rule, UpdateRule):
        raise UserError(
            f"{name} must subclass hydratron.api.UpdateRule; a torch optimizer goes in optim.torch"
        )
    if not any(rule.claims(spec) for spec in model.weights.arch.tensors if not spec.is_frozen):
        raise UserError(f"{name} claims no tensor that is trained")
    check_elementwise(rule, name, model.device)
    return [balance, rule, *rules]


def _share_out(shard: ParamShard, sharded: Sequence[DistributedOptimizer]) -> None:
    """Note which elements Megatron gives this rank to update, and where it keeps them in fp32."""
    param = shard.param
    if sharded and param.requires_grad:
        holder = next((each for each in sharded if param in getattr(each, "model_param_gbuf_map", ())), None)
        span = holder and holder._get_model_param_range_map(param)["param"]
        shard.start, shard.stop = (span.start, span.end) if span else (0, 0)
        shard.is_owner = not shard.is_copy
    if param.dtype != torch.bfloat16:
        return
    if not param.requires_grad:  # kept on the host, so that checkpoints return a frozen weight unrounded
        shard.master = torch.zeros(param.numel()) if shard.is_owner else None
    else:
        shard.master = param.main_param.detach().view(-1) if shard.stop else shard.weights.float()
