"""The loop that brings a node's weights to the newest version, and repairs them."""
