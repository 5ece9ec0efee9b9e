"""The arithmetic that is tuned for each device."""
