"""Ministral: Mistral with the sliding window in chosen layers."""

from dataclasses import replace

from hydratron.model.families import Family, llama, mistral

FAMILY = Family(
    lambda config: replace(llama.llama_like(config), windows=llama.layer_windows(config)),
    mistral.FAMILY.fields | {"layer_types"},
    llama.MODULES,
)
