"""The interface of an update rule, which AdamW, Muon and torch's optimizers share with the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hydratron.errors import UserError

if TYPE_CHECKING:
    from hydratron.config.layout import Layout
    from hydratron.model.shards import ParamShard
    from hydratron.model.tensors import NamedTensor, TensorSpec
    from hydratron.model.weights import Weights


class Settings(NamedTuple):
    """What a parameter's group decides."""

    lr: float  # the peak
    weight_decay: float | None  # None leaves it to a torch optimizer


class Segment(NamedTuple):
    """Consecutive elements that this rank updates with the same settings. Its tensors are flat fp32 views."""

    weights: Tensor
    grad: Tensor
    moments: dict[str, Tensor]
    settings: Settings


class Update(NamedTuple):
    """What one step tells every rule. The tensors are scalars on the device."""

    lr_factor: float  # the schedule's share of the peak
    divisor: Tensor  # turns the summed gradients into clipped means
    skip: Tensor  # 1 if nothing may change, else 0
    earlier: Tensor  # the updates before this one


@dataclass(frozen=True)
class Claim:
    """The tensors that a rule is given."""

    specs: list[TensorSpec]  # of the whole model
    shards: list[ParamShard]  # those of which this rank updates anything
    segments: list[Segment]  # the elements of those that are not frozen
    settings: Callable[[NamedTensor], Settings | None]  # None if frozen
    weights: Weights
    sharded_buffers: list[Any]  # Megatron's gradient buffers, if ZeRO-1 leaves each rank a part of them
    layout: Layout
    zero: bool

    @property
    def is_split(self) -> bool:
        """Whether tensors are cut among ranks."""
        return (self.zero and self.layout.world > 1) or self.layout.tp > 1


class UpdateRule:
    """Subclass it and write `update`, for a rule that treats each element on its own."""

    moments: tuple[str, ...] = ()  # each is a tensor like the weights that begins at 0 and is saved

    def claims(self, spec: TensorSpec) -> bool:
        """Whether this rule updates that tensor."""
        return True

    def update(
        self,
        weights: Tensor,
        grad: Tensor,
        moments: dict[str, Tensor],
        lr: float,
        weight_decay: float,
        step: Tensor,
    ) -> None:
        """Change `weights` and `moments` in place. `step` counts the updates from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def attach(self, claim: Claim) -> None:
        self.claim = claim

    def step(self, update: Update) -> None:
        """A skipped update is undone, as asking whether to skip would make the host wait for the device."""
        skip, number = update.skip.bool(), (update.earlier + 1).float()
        for weights, grad, moments, (lr, decay) in self.claim.segments:
            before = [(tensor, tensor.clone()) for tensor in (weights, *moments.values())]
            self.update(
                weights, grad.div_(update.divisor), dict(moments), lr * update.lr_factor, decay or 0.0, number
            )
            for tensor, old in before:
                torch.where(skip, old, tensor, out=tensor)

    def tensor_states(self) -> dict[str, Any]:
        """State beside `moments` that this rank must save, by the name of the tensor that it belongs to."""
        return {}

    def load_tensor_states(self, read: Callable[[str], Any]) -> None:
        pass


def check_elementwise(rule: UpdateRule, name: str, device: torch.device) -> None:
    """Ranks hold arbitrary runs of a tensor's elements, so where those are cut must not matter."""
    if type(rule).step is not UpdateRule.step:
        return
    noise = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).to(device)
    results = []
    for cuts in [64], [7, 57]:
        weights, moments = noise[0].clone(), {name: torch.zeros_like(noise[0]) for name in rule.moments}
        for step, grad in enumerate(noise[1:].clone(), 1):
            for part in torch.arange(64).split(cuts):
                run = slice(int(part[0]), int(part[-1]) + 1)
                given = {key: moment[run] for key, moment in moments.items()}
                rule.update(weights[run], grad[run], own := dict(given), 0.1, 0.1, noise.new_tensor(step))
                if own.keys() != given.keys() or any(own[key] is not given[key] for key in own):
                    raise UserError(f"{name} must list its state in `moments`, and change it in place")
        results.append(weights)
    if torch.equal(results[0], noise[0]):
        raise UserError(
            f"{name} leaves the weights as they are. Change them in place, as with weights.sub_()."
        )
    if not torch.allclose(results[0], results[1], rtol=1e-4, atol=1e-5):
        raise UserError(
            f"{name} does not treat each element on its own, so its result would depend on the layout. "
            "Write it as a torch optimizer and name it in optim.torch._target_, where it gets whole tensors."
        )
