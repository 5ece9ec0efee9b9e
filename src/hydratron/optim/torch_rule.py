"""Any torch optimizer, on any layout.

It gets whole fp32 tensors, shaped as in transformers. Where `tp` or ZeRO-1 cuts tensors, each is sent to one
rank that updates it and keeps its state. So a rule for whole matrices works, and its state fits every layout.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hydratron.config.optim import OptimConfig
from hydratron.errors import UserError
from hydratron.model.tensors import NamedTensor, TensorSpec
from hydratron.optim.rule import Claim, Settings, Update, UpdateRule


class _Stepper:
    """A torch optimizer whose state is saved tensor by tensor."""

    def __init__(self, cfg: OptimConfig, params: Iterable[tuple[str, Tensor, Settings]]) -> None:
        assert cfg.torch is not None
        self.params: dict[str, Tensor] = {}
        self._groups: dict[Settings, list[str]] = defaultdict(list)
        for name, param, settings in params:
            self.params[name] = torch.nn.Parameter(param)
            self._groups[settings].append(name)
        groups = [
            {"params": [self.params[name] for name in names], "lr": lr}
            | ({} if decay is None else {"weight_decay": decay})
            for (lr, decay), names in self._groups.items()
        ]
        self.optimizer = cfg.torch.build(groups, lr=cfg.peak_lr)
        self._fresh = [self._options(group) for group in getattr(self.optimizer, "param_groups", ())]

    def step(self, lr_factor: float) -> None:
        for group, settings in zip(self.optimizer.param_groups, self._groups, strict=True):
            group["lr"] = settings.lr * lr_factor
        self.optimizer.step()
        self.optimizer.zero_grad()

    def states(self) -> dict[str, Any]:
        """Some optimizers count in their groups. Options that they left alone follow the config."""
        packed, states = self.optimizer.state_dict(), {}
        for group, fresh, names in zip(
            packed["param_groups"], self._fresh, self._groups.values(), strict=True
        ):
            options = self._options(group).items()
            moved = {k: v for k, v in options if isinstance(v, Tensor) or k not in fresh or v != fresh[k]}
            for name, number in zip(names, group["params"], strict=True):
                states[name] = {"state": packed["state"].get(number, {}), "group": moved}
        return states

    def load(self, read: Callable[[str], Any]) -> None:
        packed = self.optimizer.state_dict()
        for group, names in zip(packed["param_groups"], self._groups.values(), strict=True):
            for name, number in zip(names, group["params"], strict=True):
                saved = read(name)
                group |= saved["group"]
                packed["state"] |= {number: saved["state"]} if saved["state"] else {}
        self.optimizer.load_state_dict(packed)

    @staticmethod
    def _options(group: dict[str, Any]) -> dict[str, Any]:
        return copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "lr")})


class TorchRule(UpdateRule):
    """The host waits for the device once in each step, to learn whether to skip it."""

    def __init__(self, cfg: OptimConfig) -> None:
        self._cfg, self._target = cfg, cfg.torch and cfg.torch.target
        self._stepper: _Stepper | None = None
        self._version = -1  # of the weights, when they were last copied

    def claims(self, spec: TensorSpec) -> bool:
        return self._cfg.scope == "all" or spec.is_hidden_matrix

    def attach(self, claim: Claim) -> None:
        super().attach(claim)
        every = [named for spec in claim.specs for named in spec.named_tensors() if claim.settings(named)]
        self._check(every)
        self._owners: list[tuple[NamedTensor, int]] = []
        if claim.is_split:
            loads = [0] * dist.get_world_size()
            for named in every:
                self._owners.append((named, owner := loads.index(min(loads))))
                loads[owner] += torch.Size(named.shape).numel()
        else:  # each replica updates its own copy
            held = {(shard.spec, tile.expert) for shard in claim.shards for tile in shard.tiles}
            self._owners = [(named, dist.get_rank()) for named in every if (named.spec, named.expert) in held]

    def step(self, update: Update) -> None:
        if update.skip:
            return
        stepper, rank = self._current(), dist.get_rank()
        for named, owner in self._owners:
            grad = self._collect(named, owner, lambda shard: shard.grad)
            if stepper and owner == rank:
                stepper.params[named.name].grad = grad.div_(update.divisor)
        if stepper:
            stepper.step(update.lr_factor)
        for named, owner in self._owners:
            if stepper and owner == rank:
                whole = stepper.params[named.name].detach().contiguous()
            else:
                whole = update.skip.new_empty(named.shape)
            if self.claim.is_split:
                dist.broadcast(whole, owner)
            self.claim.weights.update_range(named, whole)

    def tensor_states(self) -> dict[str, Any]:
        states, claim = (stepper.states() if (stepper := self._current()) else {}), self.claim
        return {
            named.name: states[named.name]
            for named, owner in self._owners
            if owner == dist.get_rank()
            and (claim.is_split or any(shard.is_owner for shard in claim.weights.shards_of(named.spec)))
        }

    def load_tensor_states(self, read: Callable[[str], Any]) -> None:
        if stepper := self._current():
            stepper.load(read)

    def _collect(self, named: NamedTensor, owner: int, of: Any) -> Tensor:
        whole = self.claim.weights.own_part(named, of, owned_only=self.claim.is_split)
        if self.claim.is_split:
            dist.reduce(whole, owner)
        return whole

    def _current(self) -> _Stepper | None:
        """Built once the weights are in place, as a constructor may read them. A rank may have none."""
        if self._version != self.claim.weights.version:
            self._version, mine = self.claim.weights.version, []
            for named, owner in self._owners:
                whole = self._collect(named, owner, lambda shard: shard.precise)
                if owner == dist.get_rank() and (settings := self.claim.settings(named)):
                    mine.append((named.name, whole, settings))
            if self._stepper:
                for name, whole, _ in mine:
                    self._stepper.params[name].detach().copy_(whole)
            elif mine:
                self._stepper = _Stepper(self._cfg, mine)
        return self._stepper

    def _check(self, every: list[NamedTensor]) -> None:
        """Try the optimizer on small tensors, and refuse what could not be resumed or split."""
        generator, device = torch.Generator().manual_seed(0), self.claim.weights.device
        shapes = [(16, 8), (8, 16), *([(8,)] if any(len(named.shape) < 2 for named in every) else [])]
        start = {str(n): torch.randn(shape, generator=generator).to(device) for n, shape in enumerate(shapes)}

        def made(weights: dict[str, Tensor]) -> _Stepper:
            settings = Settings(self._cfg.peak_lr or 1e-3, None)
            return _Stepper(
                self._cfg, ((name, each.detach().clone(), settings) for name, each in weights.items())
            )

        def trained(stepper: _Stepper, steps: int = 12) -> Tensor:
            for step in range(steps):
                for name, param in stepper.params.items():
                    param.grad = (1 + int(name)) ** 3 * start[name] + (step * start[name]).cos()
                torch.manual_seed(step)
                stepper.step(1.0)
            return stepper.params["1"].detach().clone()

        alone = made({"1": start["1"]})
        if not isinstance(alone.optimizer, torch.optim.Optimizer):
            raise UserError(f"optim.torch._target_={self._target} is no torch.optim.Optimizer")
        closure = inspect.signature(alone.optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UserError(f"{self._target} needs a closure, but a step computes its loss only once")
        if "weight_decay" not in alone.optimizer.defaults and any(
            settings and settings.weight_decay for settings in map(self.claim.settings, every)
        ):
            raise UserError(f"{self._target} has no weight_decay; drop it from optim and optim.groups")
        try:
            together = made(start)
        except ValueError as error:
            raise UserError(
                f"{self._target}: {error}\nWith optim.scope=hidden it gets only matrices."
            ) from None
        is_coupled = not torch.equal(trained(together), trained(alone))
        if is_coupled and (self.claim.is_split or self.claim.layout.pp * self.claim.layout.ep > 1):
            raise UserError(
                f"{self._target} draws random numbers, or lets one tensor affect another's update, so it "
                "needs all of them on one rank. Use data parallelism alone, without distributed.zero."
            )
        resumed = made(together.params)
        resumed.load(copy.deepcopy(together.states()).__getitem__)
        if not torch.equal(trained(together), trained(resumed)):
            raise UserError(
                f"{self._target} would not resume exactly. Keep all of its state in `self.state` or in its "
                "parameter groups."
            )
