"""Checkpoints on disk: which files belong to a model, and reading and writing them."""
