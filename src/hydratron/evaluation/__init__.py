"""Scoring a model on data that it is not trained on."""
