"""Our kernels in the place of transformers'. A trial decides which of them give a model's own result."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface

from hydratron.model.hf.loading import load_module
from hydratron.model.kernels.attention import Scoring, attend
from hydratron.model.kernels.elementwise import rms_norm
from hydratron.model.kernels.matmul import linear
from hydratron.model.kernels.mixture import expert_linear, mix

OURS = "hydratron"
_HARMLESS = ("position_ids", "cache_position", "input_ids")  # tensors that attention is given and ignores


class Speedups(NamedTuple):
    """By default there are none, which is the model as transformers defines it."""

    attention: str = "eager"
    experts: str = "eager"
    norms: bool = False

    def load(self, config: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
        module = load_module(
            config, tensors, dtype, attn_implementation=self.attention, experts_implementation=self.experts
        )
        for norm in module.modules() if self.norms else ():
            _fuse_norm(norm)
        return module


def accumulate_in_place(module: nn.Module) -> None:
    """Linear layers add their gradients straight to Megatron's buffers, without telling it when."""
    for each in (each for each in module.modules() if type(each) is nn.Linear):
        each.forward = partial(_linear, each)  # type: ignore[method-assign]


def recompute_layers(module: nn.Module, names: list[str]) -> None:
    for layer in map(module.get_submodule, names):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)  # type: ignore[method-assign]


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias, is_only_use=False)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    document_lengths: list[int] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, positions, head size] to [rows, positions, heads, head size]."""
    if attention_mask is not None or any(torch.is_tensor(others[name]) for name in others.keys() - _HARMLESS):
        raise NotImplementedError("this attention needs more than causality and a window")
    q, k, v = (part.permute(2, 0, 1, 3) for part in (query, key, value))
    out = attend(q, k, v, Scoring(sliding_window, scaling, softcap, s_aux), document_lengths)
    return out.transpose(0, 1).contiguous(), None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def project(name: str, x: Tensor, counts: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return expert_linear(x, getattr(module, name), bias, counts, module.is_transposed)

    def experts(x: Tensor, counts: Tensor) -> Tensor:
        if module.has_gate:
            return project("down_proj", module._apply_gate(project("gate_up_proj", x, counts)), counts)
        return project("down_proj", module.act_fn(project("up_proj", x, counts)), counts)

    return mix(hidden_states, top_k_weights, top_k_index, module.num_experts, experts)


def _fuse_norm(norm: Any) -> None:
    """Where it proves to be an RMSNorm whose gain is its weight, or 1 more."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    is_simple = type(norm).__name__.endswith("RMSNorm") and list(dict(norm.named_parameters())) == ["weight"]
    if not (is_simple and eps and norm.weight.dim() == 1):
        return
    weight, x = torch.randn(2, 1, 1, len(norm.weight), generator=torch.Generator().manual_seed(0))
    x, weight, plain = x * eps**0.5, weight.flatten(), norm.forward  # small, so that eps counts
    try:
        expected = torch.func.functional_call(norm, {"weight": weight}, x)
    except (TypeError, RuntimeError):  # it takes more, or another shape
        return

    def forward(zero_centered: bool, x: Tensor, *more: Any, **named: Any) -> Tensor:
        if more or named or x.dtype != norm.weight.dtype:
            return plain(x, *more, **named)
        return rms_norm(x, norm.weight, eps, zero_centered)

    for zero_centered in False, True:
        if torch.allclose(expected, rms_norm(x, weight, eps, zero_centered), atol=1e-5):
            norm.forward = partial(forward, zero_centered)


AttentionInterface.register(OURS, _attention)
ExpertsInterface.register(OURS, _experts)
