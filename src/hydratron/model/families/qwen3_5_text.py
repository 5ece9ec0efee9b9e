"""Qwen3.5: gated delta nets, and in every fourth layer an attention with a gate on its output."""

from dataclasses import replace
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama, qwen3
from hydratron.model.layers import Sublayer
from hydratron.model.layers.delta_net import DeltaNet
from hydratron.model.layers.norm import Norm
from hydratron.model.naming import Naming

FIELDS = llama.FIELDS | {"attention_bias", "layer_types", "linear_conv_kernel_dim"}
FIELDS |= {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"}
NET = llama.LAYER + "linear_attn"
MODULES = {
    **qwen3.MODULES,
    "delta_net": (NET,),
    "delta_in": tuple(f"{NET}.in_proj_{part}" for part in ("qkv", "qkv", "qkv", "z", "b", "a")),
    "delta_conv": (f"{NET}.conv1d",),
    "delta_norm": (f"{NET}.norm",),
    "delta_out": (f"{NET}.out_proj",),
}


def describe(config: Any, mlp: Sublayer | None = None) -> Architecture:
    norm = Norm(config.hidden_size, config.rms_norm_eps, zero_centered=True)
    arch = llama.with_attention_bias(llama.llama_like(config, mlp=mlp), config)
    arch = arch.changing("attention", qk_norm=replace(norm, size=arch.rotary_dim), output_gate=True)
    net = DeltaNet(
        *(config.hidden_size, config.linear_num_key_heads, config.linear_num_value_heads),
        *(config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim),
        activation=config.hidden_act,
        eps=config.rms_norm_eps,
    )
    mixers = {"linear_attention": net, "full_attention": arch.layers[0].attention}
    for kind in set(config.layer_types) - mixers.keys():
        raise UserError(f"layer_types holds {kind!r}. Layers are {' or '.join(mixers)}.")
    arch = arch.filling("attention", [mixers[kind] for kind in config.layer_types])
    for slot in "attention_norm", "mlp_norm":
        arch = arch.changing(slot, zero_centered=True)
    return replace(arch, final_norm=norm)


FAMILY = Family(describe, FIELDS, Naming(MODULES), partial_rotary=True)
