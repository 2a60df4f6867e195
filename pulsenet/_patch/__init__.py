"""Changes between whole versions: make a patch, replay patches, and list a delta."""
