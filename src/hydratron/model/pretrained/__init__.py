"""A transformers model's folder: fetching it, and reading its config and tensors as they were published."""
