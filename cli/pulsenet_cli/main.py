"""The entry point. It imports the rest late, so that even an early Ctrl-C is quiet."""

import signal
import sys


def main() -> None:
    # As with Ctrl-C, unfinished files are removed on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        from pulsenet_cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
