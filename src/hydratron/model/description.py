"""From the `model` section of the config to a checked transformers config, for presets and the hub alike."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hydratron.config.compose import did_you_mean, explain
from hydratron.config.layout import Shape
from hydratron.config.schema import ModelConfig
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, family_of
from hydratron.model.hub import read_config
from hydratron.model.layers.attention import check_heads
from hydratron.model.layers.custom import with_custom_sublayers
from hydratron.model.naming import check_patterns
from hydratron.model.overrides import ROPE_KEYS, Fields, check_windows, overridden

ROPE_TYPES = tuple(ROPE_KEYS)
# Fields of any family that leave the computation as it is.
GENERAL_FIELDS = frozenset({"model_type", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache"})
# Fields that transformers honours in any family's config, although none declares them, with their defaults.
UNDECLARED_FIELDS = {"is_causal": True, "per_layer_config": None}


@dataclass(frozen=True)
class Description:
    """All that is known about a model before it is built."""

    hf_config: Any
    arch: Architecture
    standard: Architecture  # what transformers builds from the config, without the user's own sublayers

    @property
    def shape(self) -> Shape:
        return _shape(self.hf_config.to_dict())

    def identity(self) -> dict[str, Any]:
        """All in the transformers config that decides what the weights mean.

        It is never stored. A checkpoint's is worked out from its config, so a new field changes no old run.
        """
        arch = self.standard
        found = {name: getattr(arch, name) for name in ("vocab", "hidden", "max_positions", "rope", "tied")}
        found |= {"model_type": self.hf_config.model_type, "layers": len(arch.layers)}
        values = defaultdict(list)
        for _, slot, sublayer in arch.sublayers():
            for name, value in vars(sublayer).items():
                if name not in ("hidden", "size"):  # those follow from the model's
                    values[f"{slot}.{name}"].append(value)
        return found | {key: each if len(set(each)) > 1 else each[0] for key, each in values.items()}


def preset_shape(cfg: ModelConfig) -> Shape | None:
    """Check a preset's fields without importing transformers, which takes seconds."""
    if cfg.kind != "preset":
        return None
    _check_overrides(cfg.config, family_of(_model_type(cfg.config)))
    shape = _shape(cfg.config, prefix="model.config.")
    check_heads(shape.heads, shape.kv_heads or shape.heads)
    return shape


def describe(
    cfg: ModelConfig,
    folder: Path | None,
    vocab_size: int | None = None,
    defaults: Fields | None = None,
    trained_length: int | None = None,
) -> Description:
    """`folder` holds config.json, and is None for a preset.

    `defaults` replace its fields, and yield to `cfg.config`. `trained_length` is the context that the weights
    were trained with, where they do not come from `folder`.
    """
    saved = (read_config(folder / "config.json") if folder else {}) | (defaults or {})
    if "quantization_config" in saved:
        raise UserError(f"{cfg.path} is quantized, which cannot be trained; use the full-precision model")
    if folder and cfg.config.get("model_type") not in (None, saved.get("model_type")):
        raise UserError(f"model.config.model_type cannot change {cfg.path}, a {saved.get('model_type')}")
    model_type = _model_type(saved | cfg.config)
    _check_overrides(cfg.config, family_of(model_type))

    from transformers import CONFIG_MAPPING

    if cfg.pretrained:
        trained_length = trained_length or saved.get("max_position_embeddings")
    fields = overridden(saved, cfg.config, CONFIG_MAPPING[model_type].attribute_map, trained_length)
    model = describe_fields(fields | ({"vocab_size": vocab_size} if vocab_size else {}))
    check_windows(cfg.config, model.arch)
    return model


def describe_fields(fields: Fields) -> Description:
    """`fields` are those of a config.json."""
    from transformers import CONFIG_MAPPING

    family = family_of(model_type := _model_type(fields))
    for name, default in UNDECLARED_FIELDS.items():
        if fields.get(name) not in (default, None, {}):
            raise _unsupported(name, fields[name], default)
    try:
        config = CONFIG_MAPPING[model_type](
            **{k: deepcopy(v) for k, v in fields.items() if k != "model_type"}
        )
    except Exception as error:  # transformers validates with exceptions of its own
        raise UserError(f"the model's config is not valid: {' '.join(str(error).split())}") from None
    _check_fields(config, family)
    arch = replace(family.describe(config), naming=family.naming)
    _check_rope(arch)
    if getattr(config, "head_dim", 0) is None:  # which transformers' Ministral cannot load
        config.head_dim = arch.rotary_dim
    return Description(config, arch, standard=arch)


def customised(model: Description, cfg: ModelConfig) -> Description:
    """With the user's own sublayers, which imports their code, and with `model.freeze`."""
    arch = with_custom_sublayers(model.standard, cfg, model.hf_config) if cfg.sublayers else model.standard
    arch = replace(arch, freeze=tuple(cfg.freeze))
    check_patterns("model.freeze", cfg.freeze, arch.tensors)
    if all(spec.is_frozen for spec in arch.tensors):
        raise UserError("model.freeze leaves nothing to train; to only evaluate, set trainer.steps=0 instead")
    return replace(model, arch=arch)


def dropout_fields(config: Any) -> dict[str, float]:
    return {name: rate for name, rate in config.to_dict().items() if _is_dropout(name) and rate}


def balance_coefficient(cfg: ModelConfig, config: Any) -> float:
    """transformers leaves a pretrained router alone unless its config asks for the router's logits."""
    if not hasattr(config, "router_aux_loss_coef"):
        if cfg.aux_loss:
            raise UserError("model.aux_loss balances experts, and this model has none")
        return 0.0
    if cfg.aux_loss is not None:
        return cfg.aux_loss
    return config.router_aux_loss_coef if config.output_router_logits or not cfg.pretrained else 0.0


def _model_type(fields: Fields) -> Any:
    """As transformers' `AutoConfig` reads it."""
    model_type = fields.get("model_type")
    return "ministral" if model_type == "mistral" and "layer_types" in fields else model_type


def _shape(fields: Fields, prefix: str = "the model's ") -> Shape:
    try:
        return Shape.model_validate(fields)
    except ValidationError as error:
        raise UserError(explain(error, prefix)) from None


def _unsupported(name: str, value: Any, default: Any) -> UserError:
    return UserError(f"the config field {name}={value} is not supported, only {default}")


def _is_dropout(name: str) -> bool:
    return name.endswith(("_pdrop", "_dropout"))


def _check_overrides(overrides: dict[str, Any], family: Family) -> None:
    for name, value in overrides.items():
        if _is_dropout(name):
            if value:
                raise UserError(
                    f"model.config.{name}: dropout would make results depend on the layout; use 0"
                )
        elif name not in family.fields | GENERAL_FIELDS:
            hint = did_you_mean(name, sorted(family.fields))
            raise UserError(f"unknown or unsupported key model.config.{name}.{hint}")


def _check_fields(config: Any, family: Family) -> None:
    from transformers import PretrainedConfig

    known = family.fields | family.irrelevant | GENERAL_FIELDS | set(PretrainedConfig().to_dict())
    for name, default in type(config)().to_dict().items():
        if name not in known and not _is_dropout(name) and getattr(config, name) != default:
            raise _unsupported(name, getattr(config, name), default)
    _shape(config.to_dict())
    if config.pad_token_id is not None and not -config.vocab_size <= config.pad_token_id < config.vocab_size:
        raise UserError(
            f"pad_token_id={config.pad_token_id} is outside the vocabulary of {config.vocab_size}, so "
            "transformers could not load the model; set +model.config.pad_token_id=null"
        )


def _check_rope(arch: Architecture) -> None:
    if arch.rope is None:
        return
    if arch.rope["rope_type"] not in ROPE_TYPES:
        raise UserError(f"rope_type={arch.rope['rope_type']!r} is not supported; these are: {ROPE_TYPES}")
    if arch.rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("the config field partial_rotary_factor is not supported")
    if arch.rotary_dim % 2:
        raise UserError(f"rotary positions need an even head size, not {arch.rotary_dim}")
