"""AdamW, Muon and the learning-rate schedules, inside Megatron's optimizer wrappers."""
