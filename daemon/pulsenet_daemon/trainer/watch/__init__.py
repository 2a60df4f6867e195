"""`serve --watch`: publish the checkpoints that a trainer leaves in a folder."""
