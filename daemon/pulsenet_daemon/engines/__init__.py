"""The inference engines that a node switches to each new version."""
