"""The files beside the weights that make a transformers folder. Every checkpoint carries them."""

import json
import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydratron.data.legacy import began_as_legacy
from hydratron.data.tokenizer import GENERIC_CLASSES
from hydratron.errors import UserError
from hydratron.model.description import Description, describe_fields
from hydratron.model.native import UNDECLARED_FIELDS
from hydratron.model.overrides import TRAINED_LENGTH, with_rope_type
from hydratron.model.pretrained.configs import Fields, build_config, fields_of
from hydratron.model.pretrained.hub import read_config
from hydratron.run.checkpoints import MODEL_FILES, read_state

log = logging.getLogger(__name__)

# transformers reads these but no longer writes them. Other tools, such as llama.cpp's converter, need them.
_VOCABULARY_FILES = (
    "*.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)


def model_files(
    hf_config: Any, tokenizer: Any, source: Path | None, stop_tokens: Sequence[int] = ()
) -> dict[str, bytes]:
    """`source` is the folder that the model came from, if any. `stop_tokens` end a turn or a document."""
    files = {"config.json": config_file(hf_config)}
    generation = {}
    if source and (path := source / "generation_config.json").exists():
        files[path.name], generation = path.read_bytes(), read_config(path)
    ends = generation.get("eos_token_id", getattr(hf_config, "eos_token_id", None))
    ends = ends if isinstance(ends, list) else [ends]
    if set(stop_tokens) - set(ends):  # a base model would stop at end-of-text only
        ends = [*stop_tokens, *ends]
        generation["eos_token_id"] = [token for token in dict.fromkeys(ends) if token is not None]
        generation.pop("_from_model_config", None)  # with it, transformers may prefer config.json
        files["generation_config.json"] = json.dumps(generation, indent=2).encode()
    return files if tokenizer is None else files | _tokenizer_files(tokenizer, hf_config.model_type)


def config_file(hf_config: Any) -> bytes:
    return json.dumps(_portable(hf_config), indent=2, sort_keys=True).encode()


def saved_model(checkpoint: Path) -> Description:
    """The model that a checkpoint's weights were trained as."""
    fields = read_config(checkpoint / MODEL_FILES / "config.json")
    if began_as_legacy(read_state(checkpoint)["data"]):  # that release copied fields that it did not follow
        for name in (*UNDECLARED_FIELDS, *(["layer_types"] if fields["model_type"] == "mistral" else [])):
            fields.pop(name, None)
        if fields.get("pad_token_id") is not None:
            fields["pad_token_id"] %= fields["vocab_size"]
    return describe_fields(fields, saved_backend(checkpoint))


def saved_backend(checkpoint: Path) -> str:
    return read_state(checkpoint).get("backend", "native")


def _tokenizer_files(tokenizer: Any, model_type: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        saved = (path for path in Path(scratch).rglob("*") if path.is_file())
        files = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in saved}
    if tokenizer.name_or_path and (source := Path(tokenizer.name_or_path)).is_dir():
        files = {
            path.name: path.read_bytes() for each in _VOCABULARY_FILES for path in source.glob(each)
        } | files
    settings = json.loads(files["tokenizer_config.json"])
    if overruled := _is_overruled(tokenizer, model_type):
        log.warning(
            f"transformers 5 gives every {model_type} model that family's way of splitting text, and this "
            "tokenizer has its own. Load the export's with PreTrainedTokenizerFast, not AutoTokenizer."
        )
    if overruled or settings.get("tokenizer_class") in GENERIC_CLASSES:
        settings["tokenizer_class"] = GENERIC_CLASSES[0]
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 reads this key as a mapping
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _is_overruled(tokenizer: Any, model_type: str) -> bool:
    from transformers.models.auto import tokenization_auto as auto

    forced = model_type in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    return forced and auto.TOKENIZER_MAPPING_NAMES[model_type] not in (
        *GENERIC_CLASSES,
        type(tokenizer).__name__,
    )


def _portable(hf_config: Any) -> dict[str, Any]:
    """transformers 4 ignores the names that 5 writes, and would fall back to its defaults in silence."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    fields = fields_of(hf_config)
    for name in ("_name_or_path", "auto_map", "id2label", "label2id"):
        fields.pop(name, None)
    fields["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[hf_config.model_type]]
    if hf_config.model_type == "qwen3_moe":
        fields["num_experts"] = hf_config.num_experts
        fields.pop("num_local_experts", None)
    with suppress(UserError, KeyError):  # a family that is new in transformers 5 may not read the older names
        older = _with_older_rope(fields)
        read = fields_of(build_config(older))["rope_parameters"]
        if with_rope_type(read) == with_rope_type(fields["rope_parameters"]):
            return older
    return fields


def _with_older_rope(fields: Fields) -> Fields:
    fields, by_type = dict(fields), fields["rope_parameters"] or {}
    if "full_attention" not in by_type:
        del fields["rope_parameters"]
    elif fields["model_type"].startswith("gemma3"):
        fields["rope_local_base_freq"] = by_type["sliding_attention"]["rope_theta"]
    rope = dict(by_type.get("full_attention") or by_type)
    fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if fields["model_type"] == "phi3" and rope.get("rope_type") == "longrope":  # it takes no other keys
        rope["type"], fields[TRAINED_LENGTH] = rope.pop("rope_type"), rope.pop(TRAINED_LENGTH)
    return fields | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}
