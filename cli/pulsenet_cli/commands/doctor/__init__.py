"""`pulsenet doctor`, and its checks."""
