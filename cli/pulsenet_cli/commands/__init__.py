"""The commands. They import what is slow only when they run, so that `status` is quick."""
