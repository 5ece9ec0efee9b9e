"""The user's own attention, MLP or norm, in the place of the model's."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from hydratron.config.layout import Layout
from hydratron.config.schema import ModelConfig, SublayerPlugin
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.layers import Cost, Sublayer, matrix_flops
from hydratron.model.layers.delta_net import DeltaNet
from hydratron.model.tensors import TensorSpec


@dataclass(frozen=True, eq=False)
class PlainModule(Sublayer):
    """An ordinary torch module. Every rank of a stage has all of it, and its parameters describe it."""

    target: str
    make: Callable[[], Any]
    sample: Any  # an instance, perhaps without memory
    original: Sublayer

    @cached_property
    def _tensors(self) -> list[TensorSpec]:
        from torch import nn

        matrices = {id(each.weight) for each in self.sample.modules() if isinstance(each, nn.Linear)}
        return [
            TensorSpec(
                name,
                parts=(math.prod(param.shape[:1]),),
                columns=(math.prod(param.shape[1:]),) if param.dim() > 1 else (),
                init="own",
                is_hidden_matrix=id(param) in matrices and min(param.shape) > 1,
                module_shape=tuple(param.shape),
                frozen_names=frozenset(() if param.requires_grad else ("*",)),
            )
            for name, param in self.sample.named_parameters()
        ]

    def tensors(self) -> list[TensorSpec]:
        return self._tensors

    def cost(self, layout: Layout, seq_len: int, micro_batch: int) -> Cost:
        """An estimate: that of what it replaces, unsplit, with its own matrices."""
        whole = self.original.cost(Layout(), seq_len, micro_batch)
        matrices = sum(spec.experts for spec in self.original.tensors())
        besides = 0 if matrices else whole.flops - matrix_flops(self.original)
        return Cost(matrix_flops(self) + besides, whole.saved * layout.cp, whole.saved_fp32 * layout.cp)

    def build(self, context: Any) -> Any:
        from hydratron.model.modules.custom import PlainModuleRunner

        return PlainModuleRunner(self, context)


def with_custom_sublayers(arch: Architecture, cfg: ModelConfig, config: Any) -> Architecture:
    """`config` is the transformers config, which a constructor may ask for."""
    layers, final_norm = list(arch.layers), arch.final_norm
    config = copy.deepcopy(config)
    config._attn_implementation = "sdpa"  # transformers' own attention is then causal without a mask
    for kind, plugin in cfg.sublayers.items():
        if max(plugin.layers or [0]) >= len(layers):
            raise UserError(f"model.{kind}.layers={plugin.layers}: the layers are 0 to {len(layers) - 1}")
        for number in set(plugin.layers or range(len(layers))):
            if kind == "attention" and isinstance(layers[number].attention, DeltaNet):
                others = [n for n, each in enumerate(arch.layers) if not isinstance(each.attention, DeltaNet)]
                raise UserError(
                    f"layer {number} has a gated delta net and no attention to replace; "
                    f"set model.attention.layers to some of {others}"
                )
            slots = {
                slot: _describe(plugin, config, number, original)
                for slot, original in layers[number].slots().items()
                if slot.endswith(kind)
            }
            layers[number] = layers[number]._replace(**slots)
        if kind == "norm" and plugin.layers is None:
            final_norm = _describe(plugin, config, len(layers), final_norm)
    return replace(arch, layers=tuple(layers), final_norm=final_norm)


def _describe(plugin: SublayerPlugin, config: Any, layer: int, original: Sublayer) -> Sublayer:
    import torch

    make = partial(
        plugin.build, config=config, hidden_size=config.hidden_size, layer_idx=layer, original=original
    )
    try:
        with torch.device("meta"):
            made = make()
    except (RuntimeError, TypeError):  # its constructor reads values, which such tensors lack
        made = make()
    if isinstance(made, Sublayer):
        return made
    if not isinstance(made, torch.nn.Module):
        raise UserError(f"{plugin.target} must be a torch.nn.Module, but it gives a {type(made).__name__}")
    return PlainModule(plugin.target, make, made.to("meta"), original)
