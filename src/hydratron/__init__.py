"""Hydratron trains language models on Megatron-Core. Importing it patches nothing."""

__version__ = "0.1.0"
