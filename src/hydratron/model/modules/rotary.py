"""Tables for rotary positions (RoPE), with the frequencies that transformers gives a config."""

from typing import Any

import torch
from torch import Tensor

from hydratron.model.architecture import Architecture, Rope, rotated_channels
from hydratron.model.overrides import TRAINED_LENGTH


class Rotary:
    """Cosines and signed sines by position, for each layer type."""

    def __init__(
        self, arch: Architecture, hf_config: Any, length: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._tables, self._length, self._switches = {}, length, {}
        for layer_type, rope in arch.ropes.items():
            lengths = [1]
            # LongRoPE has other frequencies for a whole sequence once that exceeds the trained length.
            if rope["rope_type"] == "longrope" and length > rope[TRAINED_LENGTH]:
                self._switches[layer_type] = rope[TRAINED_LENGTH]
                lengths.append(length)
            sets = (_frequencies(hf_config, layer_type, rope, arch.rotary_dim, each) for each in lengths)
            halves = zip(*(_tables(length, *each) for each in sets), strict=True)
            self._tables[layer_type] = tuple(torch.cat(each).to(device, dtype) for each in halves)

    def at(self, positions: Tensor) -> dict[str | None, tuple[Tensor, ...]]:
        """From [rows, positions] to tables of [positions, rows, 1, rotated channels]."""
        return {layer_type: self._at(layer_type, positions) for layer_type in self._tables}

    def as_in_transformers(self, layer_type: str | None, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """For whole sequences of [rows, positions, hidden]: cosines and sines of [1, positions, channels]."""
        if not self._tables:
            return None
        layer_type = layer_type if layer_type in self._tables else next(iter(self._tables))
        tables = self._at(layer_type, torch.arange(x.shape[1], device=x.device)[None])
        cos, signed_sin = (table[None, :, 0, 0] for table in tables)
        return cos, signed_sin[..., cos.shape[-1] // 2 :].repeat(1, 1, 2)

    def _at(self, layer_type: str | None, positions: Tensor) -> tuple[Tensor, ...]:
        if switch := self._switches.get(layer_type):
            documents = (positions.flatten() == 0).cumsum(0) - 1
            is_long = torch.zeros_like(documents).index_add_(
                0, documents, (positions.flatten() >= switch).long()
            )
            positions = positions + self._length * (is_long[documents] > 0).view_as(positions)
        return tuple(table[positions.T].unsqueeze(2) for table in self._tables[layer_type])


def _frequencies(config: Any, layer_type: str | None, rope: Rope, head_dim: int, length: int) -> Any:
    if rope["rope_type"] == "default":
        size = rotated_channels(rope, head_dim)
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)


def _tables(length: int, frequencies: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    angles = torch.outer(torch.arange(length).float(), frequencies)
    cos, sin = angles.cos() * scale, angles.sin() * scale
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
