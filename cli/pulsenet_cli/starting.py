"""Tell clients that a node is starting, before the imports that take long on a busy host."""

from argparse import ArgumentError, ArgumentParser
from contextlib import suppress
from functools import cache

from pulsenet._errors import PulsenetError
from pulsenet._os.control_socket import data_folder, mark_starting

mark = cache(mark_starting)  # The command takes over the mark that was made ahead of it.


def announce(arguments: list[str]) -> None:
    """Mark the folder that these options of a node name. The command reports any fault in them."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--data-dir")
    parser.add_argument("--config")
    with suppress(ArgumentError, PulsenetError, OSError):
        given = parser.parse_known_args(arguments)[0]
        mark(data_folder(given.data_dir, given.config))
