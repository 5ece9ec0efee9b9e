"""Between the fields of a config.json and transformers' config objects."""

import json
from pathlib import Path
from typing import Any

from hydratron.errors import UserError
from hydratron.model.pretrained.hub import read_config

Fields = dict[str, Any]

QUANTIZATIONS = ("fp8", "mxfp4")


def model_type_of(fields: Fields) -> Any:
    """As transformers' `AutoConfig` reads it."""
    model_type = fields.get("model_type")
    return "ministral" if model_type == "mistral" and "layer_types" in fields else model_type


def is_known(model_type: Any) -> bool:
    from transformers import CONFIG_MAPPING

    return isinstance(model_type, str) and model_type in CONFIG_MAPPING


def config_class(fields: Fields) -> Any:
    import transformers

    if is_known(model_type := model_type_of(fields)):
        return transformers.CONFIG_MAPPING[model_type]
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    same = next((name for name in names.values() if [name] == fields.get("architectures")), None)
    alike = same and getattr(transformers, same).config_class.model_type
    fix = "Try a newer transformers, or a copy of the model that was converted for it."
    raise UserError(
        f"transformers {transformers.__version__} does not know model_type={model_type!r}, and a model's own "
        "code is never run. "
        + (
            f"Its class is that of {alike}, so you can add +model.config.model_type={alike}."
            if alike
            else fix
        )
    )


def build_config(fields: Fields) -> Any:
    # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
    kind, fields = config_class(fields), json.loads(json.dumps(fields), object_hook=_special_float)
    try:
        return kind(**{name: value for name, value in fields.items() if name != "model_type"})
    except Exception as error:  # transformers validates with exceptions of its own
        raise UserError(f"the model's config is not valid: {' '.join(str(error).split())}") from None


def _special_float(value: Fields) -> Any:
    return float(value["__float__"]) if value.get("__float__") in ("Infinity", "-Infinity", "NaN") else value


def fields_of(config: Any) -> Fields:
    return json.loads(config.to_json_string(use_diff=False))


def is_multimodal(fields: Fields) -> bool:
    return isinstance(fields.get("text_config"), dict) and is_known(fields.get("model_type"))


def quantization_of(fields: Fields) -> Fields:
    holders = fields, fields.get("text_config") or {}
    return next((each["quantization_config"] for each in holders if each.get("quantization_config")), {})


def text_fields(folder: Path) -> Fields:
    """The config of the folder's language model, also where it is part of a multimodal one."""
    fields = read_config(folder / "config.json")
    if is_multimodal(fields):
        # The whole model's setting decides, and its class fills in what the text model's leaves out.
        outer = {name: fields[name] for name in ("tie_word_embeddings",) if name in fields}
        config = build_config(fields)
        text = fields_of(config.text_config)
        fields = text | outer | {"dtype": text.get("dtype") or fields_of(config).get("dtype")}
    fields.pop("quantization_config", None)
    return fields


def whole_fields(whole: Fields, text: Fields) -> Fields:
    """A multimodal model's config with another text model in it."""
    shared = {name: text[name] for name in ("tie_word_embeddings", "dtype", "torch_dtype") if name in text}
    inner = {name: value for name, value in text.items() if name != "architectures"}
    kept = {name: value for name, value in whole.items() if name not in ("quantization_config", "auto_map")}
    return kept | shared | {"text_config": inner}
