"""The typed config and its validation. Nothing here imports torch, so mistakes show at once."""
