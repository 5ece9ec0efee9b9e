"""Timers, throughput and where the numbers go. Nothing here imports Megatron."""
