"""How flags, variables and the TOML file become settings."""
