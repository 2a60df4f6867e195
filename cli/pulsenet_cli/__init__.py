"""The `pulsenet` command. Private: its commands and flags are the interface."""
