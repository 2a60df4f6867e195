"""Work on whole checkpoints, a segment at a time: select, read, diff, replay and write."""
