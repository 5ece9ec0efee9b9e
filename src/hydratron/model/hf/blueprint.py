"""Describe a transformers model from a copy of its module that has no memory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from hydratron.config.layout import Layout
from hydratron.errors import UserError
from hydratron.model.blueprint import Blueprint
from hydratron.model.hf.loading import layer_of, refusing, skeleton
from hydratron.model.layers import Cost
from hydratron.model.layers.attention import keys_seen
from hydratron.model.naming import with_frozen
from hydratron.model.pretrained.configs import Fields, fields_of
from hydratron.model.tensors import NamedTensor, TensorSpec

_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_ROUTER_BIAS = r"e_score_correction_bias$"  # bf16 would round away the differences between experts
_ROUTERS = (".gate", ".router", ".shared_expert_gate")


@dataclass(frozen=True, eq=False, kw_only=True)
class TransformersBlueprint(Blueprint):
    """Its tensors are the module's parameters and saved buffers. Its costs are estimates."""

    module: Any  # without memory
    top_k: int

    @cached_property
    def layer_names(self) -> list[str]:
        return [name for name in dict.fromkeys(map(layer_of, self.module.state_dict())) if name]

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        shared, copies = defaultdict(list), self.module.all_tied_weights_keys
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            shared[tensor].append(name)
        specs = (
            self._spec(tensor, *sorted(names, key=copies.__contains__)) for tensor, names in shared.items()
        )
        return [with_frozen(spec, self.freeze) for spec in specs]

    @property
    def depth(self) -> int:
        return max(1, len(self.layer_names))

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def layer_costs(self, layout: Layout, seq_len: int, micro_batch: int) -> list[list[Cost]]:
        costs: list[list[Cost]] = [[] for _ in range(self.depth)]
        for spec in (spec for spec in self.tensors if spec.is_hidden_matrix):
            uses = self.top_k if spec.experts else 1
            costs[spec.layer or 0].append(Cost(6 * uses * math.prod(spec.shape), uses * sum(spec.shape)))
        for number, name in enumerate(self.layer_names):
            for attention in (
                each for each in self.module.get_submodule(name).modules() if hasattr(each, "is_causal")
            ):
                width = getattr(getattr(attention, "o_proj", None), "in_features", self.hidden)
                costs[number].append(
                    Cost(12 * width * keys_seen(seq_len, getattr(attention, "sliding_window", None)), 0)
                )
        return costs

    def stored_together(self) -> Iterator[list[NamedTensor]]:
        """transformers may join or split a layer's tensors as it saves them."""
        layers = defaultdict(list)
        for named in self.named_tensors.values():
            layers[named.spec.layer].append(named)
        yield from layers.values()

    def as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return revert_weight_conversion(self.module, self.with_stacked_experts(tensors))

    def _spec(self, tensor: Any, name: str, *aliases: str) -> TensorSpec:
        path, _, leaf = name.rpartition(".")
        owner, shape, layer = self.module.get_submodule(path), tuple(tensor.shape), layer_of(name)
        is_linear = isinstance(owner, nn.Linear | Conv1D)
        is_stack = (
            path.endswith("experts") and len(shape) in (2, 3) and shape[0] == getattr(owner, "num_experts", 0)
        )
        experts, own = (shape[0], shape[1:]) if is_stack else (0, shape)
        is_matrix = len(own) == 2 and min(own) > 1 and (is_stack or is_linear) and not path.endswith(_ROUTERS)
        rows = math.prod(own[:1])
        is_fused = "gate_up_proj" in name and is_matrix and not getattr(owner, "is_transposed", False)
        spec = TensorSpec(
            name,
            parts=(rows // 2, rows - rows // 2) if is_fused else (rows,),
            columns=(math.prod(own[1:]),) if own[1:] else (),
            init="own",
            is_hidden_matrix=bool(layer and is_matrix),
            experts=experts,
            module_shape=own,
            dtype=self._dtype(name, tensor),
            slot="module",
            layer=self.layer_names.index(layer) if layer else None,
            names=(f"{path}.{{expert}}.{leaf}" if experts else name,),
            aliases=(name, *aliases),
        )
        return spec if tensor.requires_grad else replace(spec, frozen_names=frozenset("*"))

    def _dtype(self, name: str, tensor: Any) -> str | None:
        if tensor.dtype != torch.bfloat16:
            return str(tensor.dtype).removeprefix("torch.")
        strict = *(self.module._keep_in_fp32_modules_strict or ()), _ROUTER_BIAS
        return "float32" if any(re.search(pattern, name) for pattern in strict) else None


def describe_module(config: Any) -> TransformersBlueprint:
    fields, model_type = fields_of(config), config.model_type
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"model_type={model_type} cannot be trained: it has no causal LM class")
    if fields.get("is_encoder_decoder"):
        raise UserError(
            f"model_type={model_type} has is_encoder_decoder=true, and only decoders can be trained. Save "
            "its decoder alone, with transformers' AutoModelForCausalLM."
        )
    with refusing(model_type, "transformers cannot build it"):
        module = skeleton(config, torch.bfloat16)
        head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    if not isinstance(head, nn.Linear):
        raise UserError(f"model_type={model_type} cannot be trained: its output is not one linear layer")
    top_k = next((fields[name] for name in _TOP_K if isinstance(fields.get(name), int)), 0)
    return TransformersBlueprint(
        vocab=fields.get("unpadded_vocab_size") or head.out_features,
        hidden=head.in_features,
        tied=head.weight is getattr(embedding, "weight", None),
        position_limit=_position_limit(module, config, fields),
        module=module,
        top_k=top_k * any("expert" in name for name in module.state_dict()),
    )


def _position_limit(module: Any, config: Any, fields: Fields) -> int | None:
    rope = fields.get("rope_parameters") or {}
    if rope and "dynamic" not in str(rope):  # whose frequencies would depend on earlier batches
        return None
    limit = (
        getattr(config, "max_position_embeddings", None)
        or fields.get("max_seq_len")
        or fields.get("max_target_positions")
    )
    # RoBERTa's positions begin after its padding id.
    tables = (each for name, each in module.named_modules() if name.endswith("position_embeddings"))
    unused = max(
        (each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None), default=0
    )
    return limit - unused if limit and limit > 0 else None
