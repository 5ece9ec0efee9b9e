"""The transformers backend: any causal language model, as transformers' own module inside Megatron."""
