"""Megatron's optimizer wrappers around our update rules.

The wrappers keep the fp32 master weights, shard them under `zero` and gather the results. Their own
`step` reads the gradient norm on the host, so the norm, clipping and skipping are done here on the device.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from hydratron.config.schema import OptimConfig
from hydratron.engine import cpu
from hydratron.model.shards import ParamShard
from hydratron.model.weights import WeightSource
from hydratron.optim.adamw import AdamW
from hydratron.optim.guard import UpdateGuard
from hydratron.optim.muon import Muon
from hydratron.optim.slots import Slot, find_slots

# torch's CPU norm adds up in fp32 and drifts on long vectors.
NORM_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 30}


class _Rules:
    """Takes the place of the torch optimizer inside each wrapper. The first to be stepped runs them all."""

    def __init__(self, rules: Sequence[AdamW | Muon]) -> None:
        self._rules = rules
        self.param_groups: list[Any] = []
        self.pending: tuple[float, Tensor, Tensor, Tensor] | None = None

    def step(self) -> None:
        pending, self.pending = self.pending, None
        for rule in self._rules if pending else ():
            rule.step(*pending)  # type: ignore[misc]


class Optimizer:
    def __init__(
        self,
        cfg: OptimConfig,
        chunks: Sequence[Any],
        shards: Sequence[ParamShard],
        spike_factor: float | None,
    ) -> None:
        self._clip = cfg.clip
        zero, some = chunks[0].ddp_config.use_distributed_optimizer, shards[0].param
        config = OptimizerConfig(
            lr=cfg.lr,
            bf16=some.dtype == torch.bfloat16,
            params_dtype=some.dtype,
            use_distributed_optimizer=zero,
        )
        with cpu.constructing():
            self.megatron = get_megatron_optimizer(config=config, model_chunks=list(chunks))
        wrappers = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self.slots = find_slots(shards, wrappers)
        self.guard = UpdateGuard(spike_factor, some.device)

        def uses_muon(slot: Slot) -> bool:
            return cfg.kind == "muon" and slot.shard.spec.is_hidden_matrix

        rules: list[AdamW | Muon] = [AdamW(cfg, [slot for slot in self.slots if not uses_muon(slot)])]
        if cfg.kind == "muon":
            buffers = [buffer for chunk in chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]
            rules.append(Muon(cfg, list(filter(uses_muon, self.slots)), buffers if zero else []))
        self._rules = _Rules(rules)
        for wrapper in wrappers:
            wrapper.optimizer = self._rules
        size = NORM_ELEMENTS[some.device.type]
        counted = (slot.grad for slot in self.slots if slot.is_owner and slot.stop)
        self._norm_parts = [part for grad in counted for part in grad.split(size)]
        self._norm_parts.append(torch.zeros(1, device=some.device))  # a rank may speak for nothing

    def fill(self, source: WeightSource) -> None:
        """Set the weights and their master copies: a stale master would undo them at the first step."""

        def fill_slot(slot: Slot) -> None:
            param = slot.shard.param.detach().view(-1)
            in_place = param.is_cpu and not slot.has_master
            values = param.zero_() if in_place else torch.zeros(param.numel())
            for tile in slot.shard.tiles:
                source(slot.shard.spec, tile, tile.view(values))
            if not in_place:
                param.copy_(values)
                slot.main.copy_(values[slot.start : slot.stop])

        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            list(pool.map(fill_slot, self.slots))

    def squared_grad_norm(self) -> Tensor:
        """This rank's share; the shares of all ranks add up."""
        return torch.stack(torch._foreach_norm(self._norm_parts)).double().square().sum()

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, grad_norm: Tensor, tokens: Tensor) -> None:
        """The gradients are still sums over `tokens`, while `loss` and `grad_norm` are per token."""
        skip = self.guard.should_skip(loss, grad_norm)
        divisor = tokens * (grad_norm / self._clip).clamp(min=1) if self._clip else tokens
        self._rules.pending = lr, divisor.float(), skip, self.guard.updates
        self.megatron.step_with_ready_grads()
        self.guard.count(skip)
