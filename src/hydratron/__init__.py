"""Hydratron trains language models on Megatron-Core. Importing it patches nothing."""
