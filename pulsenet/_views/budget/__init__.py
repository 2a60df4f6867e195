"""Budget mode: a checkpoint with only the changes that fit a limit."""
