"""From the `model` section of the config to a checked transformers config, for presets and the hub alike."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hydratron.config.compose import explain
from hydratron.config.layout import Shape
from hydratron.config.schema import ModelConfig
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.blueprint import Blueprint
from hydratron.model.families import NATIVE_TYPES, family_of
from hydratron.model.layers.attention import check_heads
from hydratron.model.layers.custom import with_custom_sublayers
from hydratron.model.layers.delta_net import DeltaNet
from hydratron.model.naming import check_patterns
from hydratron.model.native import UNDECLARED_FIELDS, native_architecture, unsupported
from hydratron.model.overrides import (
    GENERAL_FIELDS,
    check_names,
    check_windows,
    is_dropout,
    overridden,
    with_rope_type,
)
from hydratron.model.pretrained.configs import (
    QUANTIZATIONS,
    Fields,
    build_config,
    config_class,
    fields_of,
    is_known,
    is_multimodal,
    model_type_of,
    quantization_of,
    text_fields,
)
from hydratron.model.pretrained.hub import read_config

# Fields that steer training, and leave the meaning of the weights as it is.
_TRAINING_FIELDS = {"initializer_range", "router_aux_loss_coef", "output_router_logits"}
_ONLY_REPLICAS = (
    "needs native layers, and this model runs on the transformers backend. Use data parallelism, and "
    "distributed.zero=true and trainer.recompute=true to save memory."
)


@dataclass(frozen=True)
class Description:
    """All that is known about a model before it is built."""

    hf_config: Any
    arch: Blueprint
    standard: Blueprint  # what transformers builds from the config, without the user's own sublayers
    whole: Fields | None = None  # the config of the multimodal model that it is imported from

    @property
    def backend(self) -> str:
        return "native" if isinstance(self.arch, Architecture) else "transformers"

    @property
    def shape(self) -> Shape:
        if not isinstance(arch := self.standard, Architecture):
            sizes = {"hidden_size": arch.hidden, "num_hidden_layers": arch.depth, "num_attention_heads": 1}
            return _shape(sizes | {"indivisible": _ONLY_REPLICAS})
        widths = {
            size: f"{spec.names[0].split('.')[-2]} width"
            for spec in arch.tensors
            if spec.split is not None and not spec.is_vocabulary
            for size in ([spec.shape[spec.split]] if spec.split or spec.query_groups else spec.parts)
        }
        nets = {each for *_, each in arch.sublayers() if isinstance(each, DeltaNet)}
        more = {
            "widths": tuple(widths.items()),
            "head_counts": tuple((net.heads, "key heads of linear attention") for net in nets),
            "experts": max(spec.experts for spec in arch.tensors),
        }
        return _shape(self.hf_config.to_dict()).model_copy(update=more)

    def identity(self) -> dict[str, Any]:
        """All in the transformers config that decides what the weights mean.

        It is never stored. A checkpoint's is worked out from its config, so a new field changes no old run.
        """
        arch = self.standard
        found = {"model_type": self.hf_config.model_type, "backend": self.backend, "layers": arch.depth}
        found |= {
            name: getattr(arch, name) for name in ("vocab", "hidden", "tied", "logit_scale", "logit_cap")
        }
        if not isinstance(arch, Architecture):
            return found | _meaningful_fields(self.hf_config)
        found |= {
            name: getattr(arch, name) for name in ("max_positions", "embedding_scale", "residual_scale")
        }
        found["rope"] = arch.rope and with_rope_type(dict(arch.rope))
        values = defaultdict(list)
        for _, slot, sublayer in arch.sublayers():
            for name, value in vars(sublayer).items():
                if name not in ("hidden", "size"):  # those follow from the model's
                    values[f"{slot}.{name}"].append(value)
        return found | {key: each if len(set(each)) > 1 else each[0] for key, each in values.items()}

    def natively(self) -> Architecture | None:
        """The same model on native layers, if they can honour its config."""
        with suppress(UserError):
            if isinstance(arch := describe_fields(fields_of(self.hf_config)).arch, Architecture):
                return arch
        return None


def preset_shape(cfg: ModelConfig) -> Shape | None:
    """Check a preset's fields without importing transformers, which takes seconds."""
    model_type = model_type_of(cfg.config)
    if cfg.kind != "preset" or _backend(model_type, cfg.backend) != "native":
        return None
    check_names(cfg.config, family_of(model_type).fields)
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
    published = read_config(folder / "config.json") if folder else {}
    quantization = quantization_of(published)
    if cfg.pretrained and quantization and quantization.get("quant_method") not in QUANTIZATIONS:
        raise UserError(
            f"{cfg.path} is quantized with quant_method={quantization.get('quant_method')}, and only "
            f"{' and '.join(QUANTIZATIONS)} can be undone; use the full-precision model"
        )
    saved = (text_fields(folder) if folder else {}) | (defaults or {})
    if folder and is_known(kind := saved.get("model_type")) and cfg.config.get("model_type", kind) != kind:
        raise UserError(f"model.config.model_type cannot change {cfg.path}, a {kind}")
    kind, model_type = config_class(saved | cfg.config), model_type_of(saved | cfg.config)
    if _backend(model_type, cfg.backend) == "native":
        check_names(cfg.config, family_of(model_type).fields)
    else:
        check_names(cfg.config, {*_declared(kind), *kind.attribute_map, *kind.attribute_map.values()})
    if cfg.pretrained:
        trained_length = trained_length or saved.get("max_position_embeddings")
    fields = overridden(saved, cfg.config, kind.attribute_map, trained_length)
    model = describe_fields(fields | ({"vocab_size": vocab_size} if vocab_size else {}), cfg.backend)
    if isinstance(model.arch, Architecture):
        check_windows(cfg.config, model.arch)
    return replace(model, whole=published if cfg.pretrained and is_multimodal(published) else None)


def describe_fields(fields: Fields, backend: str = "auto") -> Description:
    """`fields` are those of a language model's config.json."""
    config = build_config(fields)
    if fields.get("is_causal") is False:
        raise UserError(
            "the config field is_causal=False is not supported, as only causal models can be trained"
        )
    if text := getattr(config, "text_config", None):
        raise UserError(
            f"model_type={config.model_type} is multimodal; its language model is {text.model_type}"
        )
    pad, vocab = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
    if isinstance(pad, int) and vocab and not -vocab <= pad < vocab:
        raise UserError(
            f"pad_token_id={pad} is outside the vocabulary of {vocab}, so transformers could not load the "
            "model; set +model.config.pad_token_id=null"
        )
    if _backend(model_type_of(fields), backend) == "transformers":
        from hydratron.model.hf.blueprint import describe_module

        return Description(config, module := describe_module(config), standard=module)
    for name, default in UNDECLARED_FIELDS.items():
        if fields.get(name) not in (default, None, {}):
            raise unsupported(name, fields[name], default)
    _shape(config.to_dict())
    return Description(config, arch := native_architecture(config), standard=arch)


def customised(model: Description, cfg: ModelConfig) -> Description:
    """With the user's own sublayers, which imports their code, and with `model.freeze`."""
    arch = model.standard
    if cfg.sublayers:
        if not isinstance(arch, Architecture):
            raise UserError(
                f"model.{next(iter(cfg.sublayers))} replaces a native sublayer, and this "
                f"{model.hf_config.model_type} runs on the transformers backend; choose a native family"
            )
        arch = with_custom_sublayers(arch, cfg, model.hf_config)
    arch = replace(arch, freeze=tuple(cfg.freeze))
    check_patterns("model.freeze", cfg.freeze, arch.tensors)
    if all(spec.is_frozen for spec in arch.tensors):
        raise UserError("model.freeze leaves nothing to train; to only evaluate, set trainer.steps=0 instead")
    return replace(model, arch=arch)


def dropout_fields(config: Any) -> dict[str, float]:
    return {name: rate for name, rate in config.to_dict().items() if is_dropout(name) and rate}


def _backend(model_type: Any, asked: str) -> str:
    if asked == "native" and model_type not in NATIVE_TYPES:
        raise UserError(
            f"model.backend=native: model_type={model_type!r} has no native layers; these have: "
            f"{', '.join(NATIVE_TYPES)}. Set model.backend=auto."
        )
    return asked if asked != "auto" else "native" if model_type in NATIVE_TYPES else "transformers"


def _declared(config_class: Any) -> set[str]:
    """The fields that a config class adds to those of every config."""
    from transformers import PretrainedConfig

    with suppress(Exception):  # a few cannot be made without arguments
        return config_class().to_dict().keys() - PretrainedConfig().to_dict().keys()
    return set()


def _meaningful_fields(config: Any) -> Fields:
    fields, names = fields_of(config), _declared(type(config)) - GENERAL_FIELDS - _TRAINING_FIELDS
    kept = {
        name: fields.get(name) for name in sorted(names) if not is_dropout(name) and not name.startswith("_")
    }
    return {
        "rope": with_rope_type(kept.pop("rope_parameters", None)) or None,
        "max_positions": kept.pop("max_position_embeddings", None),
        **kept,
    }


def _shape(fields: Fields, prefix: str = "the model's ") -> Shape:
    try:
        return Shape.model_validate(fields)
    except ValidationError as error:
        raise UserError(explain(error, prefix)) from None
