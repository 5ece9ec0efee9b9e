"""The `optim` section: the update rule, the schedule and the parameter groups."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from hydratron.config.plugin import Plugin
from hydratron.config.section import Patterns, Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
SCHEDULES = ("cosine", "wsd", "linear", "constant")


class GroupConfig(Section):
    """Settings for the parameters whose transformers names match."""

    match: Patterns = Field(min_length=1)
    lr: NonNegativeFloat | None = None
    lr_scale: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def check_settings(self) -> Self:
        if self.lr is not None and self.lr_scale is not None:
            raise ValueError("a group in optim.groups takes `lr` or `lr_scale`, not both")
        if self.lr is self.lr_scale is self.weight_decay is None:
            raise ValueError("a group in optim.groups needs `lr`, `lr_scale` or `weight_decay`")
        return self


class OptimConfig(Section):
    """How gradients become updates."""

    kind: Literal["adamw", "muon", "torch"] = "adamw"
    """The optimizer. The `optim` group sets it, and presets choose `muon`."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate. Each choice of the `model` group sets its own."""
    schedule: str | Plugin = "cosine"
    """What follows the warm-up: `cosine`, `linear`, `constant`, or `wsd` (a plateau, then a linear decay),
    which presets choose. `optim.schedule._target_` names your own."""
    warmup: NonNegativeFloat = 0.05
    """The length of the linear warm-up: a share of the run if it is below 1, else a number of steps."""
    decay: Fraction = 0.4
    """For `wsd`, the share of the run in which the rate decays."""
    final_lr_ratio: Fraction = 0.1
    """Where the decay ends, as a share of the peak. Presets choose 0."""
    weight_decay: NonNegativeFloat | None = 0.1
    """The weight decay of all but norms and biases. `optim=torch` unsets it, so that the class decides."""
    beta1: Decay = 0.9
    """AdamW's decay of the mean gradient. AdamW also updates what Muon leaves."""
    beta2: Decay = 0.95
    """AdamW's decay of the mean squared gradient."""
    eps: PositiveFloat = 1e-8
    """What AdamW adds to its denominator."""
    momentum: Decay = 0.95
    """Muon's momentum."""
    clip: PositiveFloat | None = 1.0
    """The largest global gradient norm. With `null` nothing is clipped."""
    groups: dict[str, GroupConfig] = Field(default_factory=dict)
    """Parameter groups by name. Each has globs to `match`, and an `lr`, `lr_scale` or `weight_decay`."""
    torch: Plugin | None = None
    """For `optim=torch`: `optim.torch._target_` is any torch optimizer, further keys its arguments."""
    scope: Literal["all", "hidden"] = "all"
    """With `hidden`, the torch optimizer takes only the layers' matrices and AdamW the rest, as with Muon."""
    rule: Plugin | None = None
    """Your own update rule, named by `optim.rule._target_`. What it does not claim goes to `optim.kind`."""

    @field_validator("schedule", mode="before")
    @classmethod
    def check_schedule(cls, value: Any) -> Any:
        if not (value in SCHEDULES or isinstance(value, Plugin) or "_target_" in _keys(value)):
            raise ValueError(
                f"optim.schedule={value!r}: it should be {', '.join(map(repr, SCHEDULES))}, "
                "or have a `_target_`"
            )
        return value

    @model_validator(mode="after")
    def check_combination(self) -> Self:
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError("optim.warmup is a share of the run below 1, or a whole number of steps")
        if self.kind != "torch":
            if self.torch or self.scope != "all":
                raise ValueError("optim.torch and optim.scope belong to a torch optimizer; add optim=torch")
            if self.weight_decay is None:
                raise ValueError("optim.weight_decay must be a number; 0 turns it off")
        elif not self.torch:
            raise ValueError("optim=torch needs a class, as in optim.torch._target_=torch.optim.SGD")
        elif "weight_decay" in self.torch.arguments and self.weight_decay is not None:
            raise ValueError("optim.weight_decay and optim.torch.weight_decay both set it; give only one")
        return self

    @property
    def peak_lr(self) -> float:
        return self.torch.arguments.get("lr", self.lr) if self.torch else self.lr

    def unused_keys(self) -> dict[str, str]:
        """Those that have no effect with these choices, and what to tell a user who types one."""
        unused = {}
        if self.kind != "muon":
            fix = "optim.torch.momentum" if self.torch else "optim.beta1"
            unused["momentum"] = f"is Muon's; set {fix}, or choose optim=muon"
        if self.torch and self.scope == "all":
            adamws = "is the built-in AdamW's; your optimizer takes its arguments from optim.torch.*"
            unused |= dict.fromkeys(("beta1", "beta2", "eps"), adamws)
        if self.torch and "lr" in self.torch.arguments:
            unused["lr"] = "and optim.torch.lr both set the peak rate; give only one"
        if self.schedule != "wsd":
            unused["decay"] = "belongs to optim.schedule=wsd; did you mean optim.weight_decay?"
        if self.schedule == "constant":
            unused["final_lr_ratio"] = "ends a decay, and optim.schedule=constant has none"
        if isinstance(self.schedule, Plugin):
            whole = "belongs to the built-in schedules; yours gives the rate of every step"
            unused |= dict.fromkeys(("warmup", "final_lr_ratio"), whole)
        return {f"optim.{key}": reason for key, reason in unused.items()}


def _keys(value: Any) -> list[str]:
    return list(value) if isinstance(value, dict) else []
