"""A model with random weights and short rows, to see how it behaves before any download."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hydratron.model.hf.loading import quietly, skeleton
from hydratron.model.pretrained.configs import Fields

POSITIONS, SHORT = 37, 8
# Fields that take effect only in long rows.
_REACHES = re.compile(
    r"(window|window_size|chunk_size|index_topk|indexer_budget|floor_scale|original_max_position_embeddings)$"
)
_TOLERANCE = 1e-3


def shortened(fields: Fields, seq_len: int) -> Fields:
    """So that whatever acts within `seq_len` positions also acts within the probe's."""

    def short(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return shortened(value, seq_len)
        return SHORT if type(value) is int and SHORT < value < seq_len and _REACHES.search(name) else value

    return {name: short(name, value) for name, value in fields.items()}


class Noise:
    """Weights for a probe. Tensors of one shape share their memory, so a model takes about one layer's."""

    def __init__(self, device: torch.device) -> None:
        self._pattern = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(device)
        self._tensor = cache(self._make)

    def weights(self, config: Any, kind: Any = None) -> dict[str, Tensor]:
        """Tables of whole numbers are left to transformers."""
        module = skeleton(config, torch.float32, kind)
        return {
            name: self._tensor(param.shape, name.endswith("bias"))
            for name, param in module.state_dict().items()
            if param.is_floating_point()
        }

    def _make(self, shape: torch.Size, is_bias: bool) -> Tensor:
        size, pattern = shape.numel(), self._pattern
        values = (
            pattern.repeat(size // len(pattern) + 1)[:size] if size > len(pattern) else pattern[:size].clone()
        ).view(shape)
        return (
            values.mul_(max(1, shape[-1]) ** -0.5) if len(shape) > 1 else values.mul_(0.2).add_(not is_bias)
        )


def probe_tokens(vocab: int, fields: Fields, length: int, device: torch.device) -> Tensor:
    """Three rows without any id that the config gives a meaning."""
    special = {value for name, value in fields.items() if "token" in name and isinstance(value, int)}
    ids = torch.tensor([id for id in range(min(vocab, 1000)) if id not in special])
    return ids[torch.randint(len(ids), (3, length), generator=torch.Generator().manual_seed(0))].to(device)


def logits_of(module: Any, tokens: Tensor, **inputs: Any) -> Tensor:
    with torch.no_grad(), quietly():
        return module(input_ids=tokens, use_cache=False, **inputs).logits


def are_close(logits: Tensor, expected: Tensor) -> bool:
    """For every single token."""
    if logits.shape != expected.shape:
        return False
    return bool(((logits - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def leaves_of(output: Tensor) -> Iterator[Tensor]:
    """The parameters that would get a gradient from it."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
