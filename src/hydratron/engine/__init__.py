"""The only package that patches a library or knows which Megatron-Core release is installed."""
