"""The entry point. It imports the rest late, so that even an early Ctrl-C is quiet."""

import signal
import sys


def main() -> None:
    # SIGTERM unwinds the stack as Ctrl-C does, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if sys.argv[1:2] in (["serve"], ["join"]):
            from pulsenet_cli.starting import announce

            announce(sys.argv[2:])
        from pulsenet_cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
