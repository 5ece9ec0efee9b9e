"""Lay `model.config` over a saved config, so that each override takes effect and changes nothing else.

A saved config spells out fields that transformers derived from others, and those would win over an override.
"""

from typing import Any

from hydratron.config.compose import did_you_mean
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture

Fields = dict[str, Any]

TRAINED_LENGTH = "original_max_position_embeddings"
WINDOW_FIELDS = frozenset({"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"})
_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# What each rope_type reads, beside rope_theta.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", TRAINED_LENGTH),
    "yarn": ("factor", TRAINED_LENGTH, *_YARN),
}


def overridden(
    saved: Fields, overrides: Fields, aliases: dict[str, str], trained_length: int | None
) -> Fields:
    """`aliases` are the config class's other names for fields. `trained_length` is that of the weights."""
    changed = {aliases.get(name, name) for name in overrides}
    fields = {name: value for name, value in saved.items() if aliases.get(name, name) not in changed}
    fields |= overrides
    if "rope_parameters" in overrides:
        for older_spelling in "rope_scaling", "rope_theta", TRAINED_LENGTH:
            fields.pop(older_spelling, None)
        fields["rope_parameters"] = _merged_rope(saved, overrides["rope_parameters"], trained_length)
    if "use_sliding_window" in fields and _outdates_layer_types(saved, overrides):
        fields.pop("layer_types", None)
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


def _rope_type(rope: Fields) -> Fields:
    rope = dict(rope)
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _merged_rope(saved: Fields, changes: Any, trained_length: int | None) -> Fields:
    if not isinstance(changes, dict):
        raise UserError("model.config.rope_parameters has keys, as in +model.config.rope_parameters.factor=4")
    before = _rope_type(saved.get("rope_scaling") or saved.get("rope_parameters") or {})
    if "rope_theta" in saved:
        before.setdefault("rope_theta", saved["rope_theta"])
    if TRAINED_LENGTH in saved:
        before[TRAINED_LENGTH] = saved[TRAINED_LENGTH]
    changes = _rope_type(changes)
    kind = changes.get("rope_type", before.setdefault("rope_type", "default"))
    if kind != before["rope_type"]:  # the other type's settings mean nothing to this one
        before = {key: before[key] for key in ("rope_theta", "partial_rotary_factor") if key in before}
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
