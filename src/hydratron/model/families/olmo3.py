"""OLMo 3: OLMo 2 with a sliding window in chosen layers."""

from hydratron.model.families import Family, llama, olmo2

FAMILY = Family(
    lambda config: olmo2.with_olmo_norms(llama.llama_like(config, llama.layer_windows(config)), config),
    olmo2.FAMILY.fields | {"sliding_window", "layer_types"},
    olmo2.FAMILY.naming,
)
