"""The `dtype` option: a checkpoint in another float format."""
