"""The commands that make and revoke invitations."""

import os
import stat
import sys
from contextlib import suppress
from typing import Annotated

import msgspec
from typer import Argument, Option

from pulsenet._client.connection import BRIEF_STARTUP_SECONDS, Client
from pulsenet._format import control
from pulsenet._format.invitation import check_name
from pulsenet._wording import listed, moment
from pulsenet_cli.config.options import DataDir, Json, parsed
from pulsenet_cli.output import terminal
from pulsenet_daemon.settings.units import parse_duration


def invite(
    name: Annotated[
        str | None, Option("--name", help="What `revoke` will take.", show_default="generated")
    ] = None,
    expires: Annotated[
        int | None,
        parsed(
            "DURATION",
            parse_duration,
            "Shut its holders out after this long, such as 30d.",
            show_default="never",
        ),
    ] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Print a ticket. Any number of hosts may share it, and all can read the weights."""
    if name is not None:
        check_name(name)
    request = control.Invite(name, expires)
    invited = Client(data_dir).call(request, control.Invited, startup=BRIEF_STARTUP_SECONDS)
    _keep_output_private()
    terminal.result(as_json, msgspec.structs.asdict(invited), [invited.ticket])
    if not as_json:
        end = f"expires at {moment(invited.expires)}" if invited.expires else "never expires"
        places = ", ".join(address.partition("/p2p/")[0] for address in invited.addresses)
        terminal.note(f"This invitation is named {invited.name}, and {end}. It leads to {places}")


def _keep_output_private() -> None:
    """Shut other users out of the new file in `invite > FILE`, since a ticket opens the weights."""
    with suppress(OSError):
        status = os.fstat(output := sys.stdout.fileno())
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            os.fchmod(output, stat.S_IMODE(status.st_mode) & ~stat.S_IRWXO)


def revoke(
    name: Annotated[str, Argument(help="The invitation's name, as `status` shows it.")],
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Shut an invitation's holders out. They keep the weights that they have."""
    check_name(name)
    client = Client(data_dir)
    hosts = client.call(control.Revoke(name), control.Revoked, startup=BRIEF_STARTUP_SECONDS).hosts
    outcome = f"That shuts out {listed(hosts)}." if hosts else "No host in touch holds it."
    terminal.result(as_json, {"name": name, "hosts": hosts}, [f"Revoked {name}. {outcome}"])
