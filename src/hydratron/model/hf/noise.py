"""Random weights that let a model of any size run in little memory, and without amplifying rounding."""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hydratron.model.hf.loading import layer_of, skeleton

_FAINT = 1e-6  # small enough that no norm blows it up again, and not 0, which some routers divide by
_ALWAYS_LIVE = 4  # of the first layers
_LAYER_NUMBER = re.compile(r"idx|index$|_id$|layer_num")


class Noise:
    """Tensors of one shape share their memory, so a model takes about that of its embedding and a layer."""

    def __init__(self, device: torch.device) -> None:
        self._pattern = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
        self._tensor, self._device, self._copies = cache(self._make), device, dict[Any, Tensor]()

    def weights(self, config: Any, kind: Any = None) -> dict[str, Tensor]:
        """On the host, where transformers loads them. Tables, such as masks, are left to it.

        A layer that repeats an earlier one gets faint matrices: it would show nothing new, and over dozens of
        layers rounding grows until routers choose other experts.
        """
        module = skeleton(config, torch.float32, kind)
        faint = _repeats(module, config.get_text_config())
        return {
            name: self._tensor(each.shape, name.endswith("bias"), each.dim() > 1 and layer_of(name) in faint)
            for name, each in module.state_dict(keep_vars=True).items()
            if each.is_floating_point() and (isinstance(each, nn.Parameter) or each.dim() < 2)
        }

    def to_device(self, module: Any) -> Any:
        """`module.to` would give each parameter memory of its own."""
        return module._apply(
            lambda x: self._copies[key] if (key := _key(x)) in self._copies else x.to(self._device)
        )

    def _make(self, shape: torch.Size, is_bias: bool, is_faint: bool) -> Tensor:
        size = shape.numel()
        values = self._pattern[:size].repeat(-(-size // len(self._pattern)))[:size].view(shape)
        if len(shape) > 1:
            values.mul_(max(1, shape[-1]) ** -0.5 * (_FAINT if is_faint else 1))
        else:
            values.mul_(0.2).add_(not is_bias)
        self._copies[_key(values)] = values.to(self._device)
        return values


def _key(x: Tensor) -> Any:
    return x.data_ptr(), x.shape, x.stride()


def _repeats(module: Any, config: Any) -> set[str]:
    """The layers whose modules, shapes and settings an earlier layer has too."""
    names = [name for name in dict.fromkeys(map(layer_of, module.state_dict())) if name]
    lists = [each for each in vars(config).values() if isinstance(each, list | tuple)]
    seen, repeats = set(), set()
    for name in names:
        layer, (stack, _, number) = module.get_submodule(name), name.rpartition(".")
        settings = [
            (key, value)
            for part in layer.modules()
            for key, value in vars(part).items()
            if isinstance(value, bool | int | str | None) and not _LAYER_NUMBER.search(key)
        ]
        kind = repr(
            (stack, layer, settings, [each[int(number)] for each in lists if len(each) > int(number)])
        )
        if kind in seen and int(number) >= _ALWAYS_LIVE:
            repeats.add(name)
        seen.add(kind)
    return repeats
