"""From a transformers config to a Megatron `GPTModel`. The modules that only describe a model need no torch."""
