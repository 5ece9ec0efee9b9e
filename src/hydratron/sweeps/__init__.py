"""Hydra's multirun: each job's folder, resuming a sweep, and the table of results."""
