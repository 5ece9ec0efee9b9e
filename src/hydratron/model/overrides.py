"""Lay `model.config` over a saved config, so that each override takes effect and changes nothing else.

A saved config spells out fields that transformers derived from others, and those would win over an override.
"""

from collections.abc import Collection
from itertools import cycle, islice
from typing import Any

from hydratron.config.compose import did_you_mean
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.pretrained.configs import Fields, build_config

# Fields of any family that leave the computation as it is.
GENERAL_FIELDS = frozenset({"model_type", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache"})
TRAINED_LENGTH = "original_max_position_embeddings"
WINDOW_FIELDS = frozenset({"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"})
_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# What each rope_type reads, beside rope_theta.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", TRAINED_LENGTH),
    "yarn": ("factor", TRAINED_LENGTH, *_YARN),
    "longrope": ("factor", TRAINED_LENGTH, "attention_factor", "short_factor", "long_factor"),
}
_OLDER_ROPE_FIELDS = ("rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")


def is_dropout(name: str) -> bool:
    return name.endswith(("_pdrop", "dropout", "dropout_prob", "dropout_rate", "layerdrop"))


def check_names(overrides: Fields, honoured: Collection[str]) -> None:
    for name, value in overrides.items():
        if is_dropout(name):
            if value:
                raise UserError(
                    f"model.config.{name}: dropout would make results depend on the layout; use 0"
                )
        elif name not in honoured and name not in GENERAL_FIELDS:
            raise UserError(
                f"unknown or unsupported key model.config.{name}.{did_you_mean(name, sorted(honoured))}"
            )


def overridden(
    saved: Fields, overrides: Fields, aliases: dict[str, str], trained_length: int | None
) -> Fields:
    """`aliases` are the config class's other names for fields. `trained_length` is that of the weights."""
    changed = {aliases.get(name, name) for name in overrides}
    fields = {name: value for name, value in saved.items() if aliases.get(name, name) not in changed}
    fields |= overrides
    if "rope_parameters" in overrides:
        for older_spelling in {*_OLDER_ROPE_FIELDS, TRAINED_LENGTH} - overrides.keys():
            fields.pop(older_spelling, None)
        asked = {"model_type": fields["model_type"]} | saved
        fields["rope_parameters"] = _merged_ropes(asked, overrides["rope_parameters"], trained_length)
        if TRAINED_LENGTH in saved and TRAINED_LENGTH in fields["rope_parameters"]:  # Phi-3 prefers this one
            fields.setdefault(TRAINED_LENGTH, fields["rope_parameters"][TRAINED_LENGTH])
    if "max_window_layers" in fields and _outdates_layer_types(saved, overrides):
        fields.pop("layer_types", None)
    if (depth := overrides.get("num_hidden_layers")) and isinstance(depth, int):
        for name, value in fields.items():  # a list with an entry for each layer goes on in its pattern
            is_per_layer = (
                isinstance(value, list) and "layer" in name and len(value) == saved.get("num_hidden_layers")
            )
            if is_per_layer and name not in overrides and name != "mlp_only_layers":
                fields[name] = list(islice(cycle(value), depth))
    return fields


def check_windows(overrides: Fields, arch: Architecture) -> None:
    """Qwen's windows hang on three fields, and transformers ignores any one of them alone."""
    asked = [name for name in ("sliding_window", "use_sliding_window") if overrides.get(name)]
    if asked and not any(getattr(layer.attention, "window", None) for layer in arch.layers):
        raise UserError(
            f"model.config.{asked[0]} leaves every layer without a sliding window. Set sliding_window, and "
            "in a Qwen also use_sliding_window=true and, if it is dense, max_window_layers (the first layer "
            "that has a window) or layer_types."
        )


def with_rope_type(rope: Fields | None) -> Fields:
    """In the place of its older name, `type`."""
    rope = dict(rope or {})
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _merged_ropes(saved: Fields, changes: Any, trained_length: int | None) -> Fields:
    """Some families have rope_parameters for each type of layer."""
    if not isinstance(changes, dict):
        raise UserError("model.config.rope_parameters has keys, as in +model.config.rope_parameters.factor=4")
    usual = getattr(build_config(saved), "rope_parameters", None) or {}
    if usual and "rope_type" not in usual:
        if changes.keys() - usual.keys() or not all(isinstance(each, dict) for each in changes.values()):
            raise UserError(
                "this model has rope_parameters for each type of layer, as in "
                f"+model.config.rope_parameters.{min(usual)}.rope_theta=1e6"
            )
        return usual | {
            kind: _merged_rope(usual[kind], each, trained_length) for kind, each in changes.items()
        }
    return _merged_rope(usual, changes, trained_length)


def _merged_rope(before: Fields, changes: Fields, trained_length: int | None) -> Fields:
    before = with_rope_type(before)
    changes = with_rope_type(changes)
    kind = changes.get("rope_type", before.setdefault("rope_type", "default"))
    if kind != before["rope_type"]:  # the other type's settings mean nothing to this one
        before = {
            key: value for key, value in before.items() if key.startswith(("rope_theta", "partial", "mrope"))
        }
    rope = {key: value for key, value in (before | changes).items() if value is not None}
    if kind in ROPE_KEYS:
        known = ("rope_type", "rope_theta", "partial_rotary_factor", *ROPE_KEYS[kind])
        for key in changes.keys() & rope.keys() - set(known):
            raise UserError(
                f"model.config.rope_parameters.{key} means nothing to rope_type={kind}, which takes "
                f"{', '.join(('rope_theta', *ROPE_KEYS[kind]))}.{did_you_mean(key, known)}"
            )
        # transformers would take max_position_embeddings, which whoever extends the context raises too.
        if TRAINED_LENGTH in known and trained_length:
            rope.setdefault(TRAINED_LENGTH, trained_length)
    return rope


def _outdates_layer_types(saved: Fields, overrides: Fields) -> bool:
    if "layer_types" in overrides:
        return False
    if "sliding_window" in overrides:  # another width keeps the saved choice of layers
        has_windows = "sliding_attention" in (saved.get("layer_types") or ())
        if not (has_windows and overrides["sliding_window"]):
            return True
    deciding = ("use_sliding_window", "max_window_layers", "num_hidden_layers")
    return any(name in overrides and overrides[name] != saved.get(name) for name in deciding)
