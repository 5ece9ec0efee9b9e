"""A run's folder: its layout, its lock and the rules for resuming it. Nothing here imports torch."""
