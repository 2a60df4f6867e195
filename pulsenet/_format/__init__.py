"""Every stored and signed format, as pure functions between bytes and values."""
