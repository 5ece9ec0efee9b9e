"""Short rows for a model, to see how it behaves before any download."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydratron.model.hf.loading import quietly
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


def probe_tokens(vocab: int, fields: Fields, length: int, device: torch.device, seed: int = 0) -> Tensor:
    """Three rows without any id that the config gives a meaning."""
    special = {value for name, value in fields.items() if "token" in name and isinstance(value, int)}
    ids = torch.tensor([id for id in range(min(vocab, 1000)) if id not in special])
    return ids[torch.randint(len(ids), (3, length), generator=torch.Generator().manual_seed(seed))].to(device)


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
