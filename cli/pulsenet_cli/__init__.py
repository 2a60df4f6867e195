"""The `pulsenet` command. Its modules are private; its commands and flags are the interface."""
