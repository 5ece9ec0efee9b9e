"""Whether native layers can honour a transformers config, and the architecture that they make of it."""

from dataclasses import replace
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture, rotated_channels
from hydratron.model.families import Family, family_of
from hydratron.model.overrides import GENERAL_FIELDS, ROPE_KEYS, is_dropout

# Fields that transformers honours in any family's config, although none declares them, with their defaults.
UNDECLARED_FIELDS = {"is_causal": True, "per_layer_config": None}
WAY_ON = "model.backend=transformers takes the model as transformers builds it."


def native_architecture(config: Any) -> Architecture:
    family = family_of(config.model_type)
    _check_fields(config, family)
    arch = replace(family.describe(config), naming=family.naming)
    _check_rope(arch, family)
    if getattr(config, "head_dim", 0) is None:  # which transformers' Ministral cannot load
        config.head_dim = arch.rotary_dim
    return arch


def unsupported(name: str, value: Any, default: Any) -> UserError:
    return UserError(
        f"the config field {name}={value} is not supported by native layers, only {default}. {WAY_ON}"
    )


def _check_fields(config: Any, family: Family) -> None:
    from transformers import PretrainedConfig

    known = family.fields | family.irrelevant | GENERAL_FIELDS | set(PretrainedConfig().to_dict())
    known |= {"partial_rotary_factor"}  # which takes effect only through rope_parameters
    for name, default in type(config)().to_dict().items():
        if name not in known and not is_dropout(name) and getattr(config, name) != default:
            raise unsupported(name, getattr(config, name), default)


def _check_rope(arch: Architecture, family: Family) -> None:
    for rope in arch.ropes.values():
        if rope["rope_type"] not in ROPE_KEYS:
            raise unsupported("rope_type", repr(rope["rope_type"]), ", ".join(ROPE_KEYS))
        if (share := rope.get("partial_rotary_factor", 1)) != 1 and not family.partial_rotary:
            raise UserError(
                f"transformers ignores partial_rotary_factor={share} in this family. Drop it, "
                "or choose phi3, glm4_moe or qwen3_5_text."
            )
        if (size := rotated_channels(rope, arch.rotary_dim)) % 2 or not 0 < size <= arch.rotary_dim:
            raise UserError(f"rotary positions need an even head size, or an even part of it, not {size}")
