"""Run a transformers model up to its output layer."""

from typing import Any

from torch import Tensor


class Body:
    """Takes over the module's output layer, so that no logits are computed."""

    def __init__(self, module: Any) -> None:
        self._module, self._hidden = module, list[Tensor]()
        module.get_output_embeddings().forward = self._keep

    def __call__(self, tokens: Tensor, with_routers: bool, **inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """[rows, positions, hidden], and if asked each router's logits as [rows, positions, experts]."""
        inputs |= {"output_router_logits": True} if with_routers else {}
        output = self._module(input_ids=tokens, use_cache=False, **inputs)
        routers = getattr(output, "router_logits", None) if with_routers else None
        return self._hidden.pop(), [
            each.view(*tokens.shape, -1) for each in routers or () if each is not None
        ]

    def _keep(self, hidden: Tensor) -> Tensor:
        self._hidden.append(hidden)
        return hidden.detach()[..., :1].clone()
