"""From a transformers config to this rank's part of a Megatron `GPTModel`. Describing one needs no torch."""
