"""How a user's torch module is called, in training and inside a transformers model."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hydratron.errors import UserError
from hydratron.model.layers.custom import PlainModule
from hydratron.model.modules.rotary import Rotary


class PlainCall(nn.Module):
    """Calls the module with those of transformers' arguments that its `forward` names."""

    def __init__(self, plain: PlainModule) -> None:
        super().__init__()
        self.module, self.target = plain.make(), plain.target
        self.window = getattr(plain.original, "window", None)
        self.layer_type = getattr(plain.original, "layer_type", None)
        self.asked = inspect.signature(self.module.forward).parameters.keys()

    def forward(self, x: Tensor, rotary: Rotary | None) -> tuple[Tensor, dict[str, Tensor]]:
        offered: dict[str, Any] = {"position_embeddings": None, "attention_mask": None}
        if rotary and "position_embeddings" in self.asked:
            offered["position_embeddings"] = rotary.as_in_transformers(self.layer_type, x)
        if "attention_mask" in self.asked and self.window and self.window < x.shape[1]:
            causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
            offered["attention_mask"] = causal.triu(1 - self.window)[None, None]
        result = self.module(x, **{name: value for name, value in offered.items() if name in self.asked})
        out, terms = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
        terms = terms if isinstance(terms, dict) else {}
        if not isinstance(out, Tensor) or out.shape != x.shape:
            raise UserError(f"{self.target} must return [rows, positions, hidden], like its input")
        for name, values in terms.items():
            if getattr(values, "shape", None) != x.shape[:2]:
                raise UserError(f"{self.target} must report {name!r} for each token, as [rows, positions]")
        return out.to(x.dtype), terms
