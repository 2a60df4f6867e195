"""The pulsenet node. Private: run it through the `pulsenet` command."""
