"""The entry point. It imports the rest late, so that even an early Ctrl-C is quiet."""

import signal
import sys


def main() -> None:
    # SIGTERM unwinds the stack as Ctrl-C does, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        from pulsenet_cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
