"""What is published in place of the checkpoint that was given."""
