"""From a transformers config to a Megatron `GPTModel`. Describing a model needs no torch."""
