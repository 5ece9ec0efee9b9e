"""Granite: Llama with four constant factors."""

from dataclasses import replace
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.families import Family, llama

FIELDS = {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"}


def describe(config: Any) -> Architecture:
    return replace(
        llama.describe(config).changing("attention", scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILY = Family(describe, llama.FAMILY.fields | FIELDS, llama.NAMING)
