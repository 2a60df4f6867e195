"""The `pulsenet` command, and the one place where an error becomes a message and an exit status.

Commands import what is slow to load only when they run, so that `status` is quick.
"""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from pulsenet._disk import files
from pulsenet._errors import NoNodeError, PulsenetError, UsageError, WaitTimeoutError
from pulsenet_cli import nodes, offline, queries, versions
from pulsenet_cli.terminal import note

_EXIT_STATUSES: dict[type, int] = {UsageError: 2, NoNodeError: 3, WaitTimeoutError: 4}
_PANELS = {
    "Run a node": (nodes.serve, nodes.join, nodes.invite),
    "Move weights": (versions.publish, versions.wait, versions.export, versions.hold),
    "Look at a node": (queries.status, queries.log, queries.verify),
    "Patch files, with no node": (offline.diff, offline.apply),
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 no node is running, 4 timed out.",
)
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _print_release(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pulsenet {version('pulsenet')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_release, help="Print the release.")
    ] = False,
) -> None:
    """Keep inference hosts on a trainer's newest weights, peer to peer and bit for bit."""


def main() -> None:
    # As with Ctrl-C, unfinished files are removed on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (PulsenetError, OSError) as error:
        note(f"Error: {error if isinstance(error, PulsenetError) else files.explain(error)}")
        sys.exit(_EXIT_STATUSES.get(type(error), 1))
