"""`pulsenet analyze`, and its tables and report."""
