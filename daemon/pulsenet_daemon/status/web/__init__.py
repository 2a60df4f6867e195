"""What `--http` serves: probes, metrics, the status and a page."""
