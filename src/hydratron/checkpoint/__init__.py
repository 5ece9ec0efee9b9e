"""Saving, loading and exporting Megatron distributed checkpoints."""
