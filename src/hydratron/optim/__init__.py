"""Update rules, parameter groups and schedules, inside Megatron's optimizer wrappers."""
