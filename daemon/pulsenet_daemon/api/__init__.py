"""The local socket, on which the commands and the Python API talk to a node."""
