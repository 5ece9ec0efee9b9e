"""What a sublayer's module is built from, and what it is given in each call."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from hydratron.config.layout import Layout
from hydratron.metrics.timers import Timers
from hydratron.model.architecture import Architecture
from hydratron.model.kernels.elementwise import Kernels
from hydratron.model.modules.linear import ColumnLinear, RowLinear, WholeLinear
from hydratron.model.modules.rotary import Rotary
from hydratron.model.tensors import TensorSpec

Terms = dict[str, Tensor]  # for the metrics: this rank's share of sums over the supervised tokens
STEP_METRICS = ("tokens", "lr", "grad_norm", "skipped")  # a term of such a name would be mixed up with them


@dataclass(frozen=True)
class LayerInputs:
    """What every sublayer may read of a micro-batch. None of them changes it."""

    positions: Tensor  # [all positions, rows or 1], counted from each document's start
    # By layer type: cosines and signed sines, [all positions, rows or 1, 1, rotated channels].
    rotations: dict[str | None, tuple[Tensor, ...]]
    document_lengths: list[int] | None  # row after row; None where each row is one document
    row_weights: Tensor  # [rows]: the supervised tokens in each


@dataclass(frozen=True)
class BuildContext:
    """Makes a module's parameters from its tensors' descriptions, and marks each with its own."""

    arch: Architecture
    layout: Layout
    megatron_config: Any
    kernels: Kernels
    device: torch.device
    timers: Timers
    seed: int
    seq_len: int
    rotary: Rotary
    balance_coefficient: float
    layer: int | None = None
    slot: str = "ends"
    specs: dict[str, TensorSpec] = field(default_factory=dict)

    def of(self, layer: int | None, slot: str) -> Self:
        specs = {spec.name: spec for spec in self.arch.tensors if (spec.layer, spec.slot) == (layer, slot)}
        return replace(self, layer=layer, slot=slot, specs=specs)

    def linear(self, name: str) -> nn.Module:
        """Tensor-parallel, along the axis that its weight's description names."""
        spec, has_bias = self.specs[f"{name}.weight"], f"{name}.bias" in self.specs
        if spec.split is None:
            bias = self.parameter(f"{name}.bias") if has_bias else None
            return WholeLinear(self.parameter(f"{name}.weight"), bias)
        kind = ColumnLinear if spec.split == 0 else RowLinear
        module = kind(self.megatron_config, spec.shape[1], spec.shape[0], has_bias)
        for ending, param in module.named_parameters():
            self.bind(param, f"{name}.{ending}")
        return module

    def parameter(self, name: str) -> nn.Parameter:
        """This rank's rows of a tensor, or its experts."""
        spec = self.specs[name]
        experts = (spec.experts // self.layout.ep,) if spec.experts else ()
        rows = spec.shape[0] // (1 if spec.split is None else self.layout.tp)
        param = nn.Parameter(
            torch.empty(*experts, rows, *spec.columns, dtype=self.megatron_config.params_dtype)
        )
        return self.bind(param, name)

    def bind(self, param: nn.Parameter, name: str) -> nn.Parameter:
        spec = vars(param)["spec"] = self.specs[name]
        if spec.experts:
            vars(param)["allreduce"] = False  # Megatron then reduces it among this expert's copies
        elif spec.split is None:
            vars(param)["sequence_parallel"] = self.layout.sequence_parallel  # and sums this over `tp`
        if spec.init == "own":
            vars(param)["initial"] = param.detach().cpu().float().clone()
        param.requires_grad_(not spec.is_frozen)
        return param
