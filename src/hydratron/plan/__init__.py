"""A job's memory and the layouts that fit, worked out without building the model."""
