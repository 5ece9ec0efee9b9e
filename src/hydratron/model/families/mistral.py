"""Mistral: Llama with a sliding window."""

from hydratron.model.families import Family, llama

FAMILY = Family(
    lambda config: llama.llama_like(config, llama.same_windows(config)),
    llama.FIELDS | {"sliding_window"},
    llama.NAMING,
)
