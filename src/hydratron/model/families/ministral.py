"""Ministral: Mistral with the sliding window in chosen layers."""

from hydratron.model.families import Family, llama, mistral

FAMILY = Family(
    lambda config: llama.llama_like(config, llama.layer_windows(config)),
    mistral.FAMILY.fields | {"layer_types"},
    llama.NAMING,
)
