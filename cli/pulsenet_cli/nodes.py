"""The commands that run a node, and let others in."""

import codecs
import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pulsenet._client.connection import BRIEF_STARTUP_SECONDS, Client
from pulsenet._disk.control_socket import data_folder
from pulsenet._errors import UsageError
from pulsenet._format import control, limits
from pulsenet._format.invitation import check_name
from pulsenet._format.ticket import Ticket, decode_ticket
from pulsenet._format.wire import Role
from pulsenet_cli import terminal
from pulsenet_cli.options import DEFAULT_PORT, DataDir, Json, parse_listen

_EVERYWHERE = f"0.0.0.0:{DEFAULT_PORT}"

Listen = Annotated[str, Option(metavar="HOST:PORT", help="Port 0 picks a free one.")]
Peers = Annotated[
    list[str] | None,
    Option("--peer", metavar="MULTIADDR", help="Another member to dial. May be repeated."),
]
Name = Annotated[
    str | None,
    Option("--name", help="What others call this node.", show_default="the host's name"),
]
WeightsDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Where versions appear. It holds no secret, and may be on tmpfs.",
        show_default="DATA_DIR/weights",
    ),
]


class ServeRole(StrEnum):
    trainer = "trainer"


class JoinRole(StrEnum):
    inference = "inference"


def serve(
    role: Annotated[ServeRole, Option(help="For a peer, use `pulsenet join`.")] = ServeRole.trainer,
    data_dir: DataDir = None,
    listen: Listen = _EVERYWHERE,
    peers: Peers = None,
    name: Name = None,
    weights_dir: WeightsDir = None,
    anchor_every: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Keep every Nth version whole.", show_default="up to 50"),
    ] = None,
) -> None:
    """Run the trainer's node. The first run creates the channel."""
    _run("trainer", None, data_dir, listen, peers, name, weights_dir, anchor_every)


def join(
    ticket: Annotated[
        str | None,
        Argument(
            help="From `pulsenet invite`. It is remembered.",
            show_default="PULSENET_TICKET",
        ),
    ] = None,
    role: Annotated[JoinRole, Option(help="What this node does.")] = JoinRole.inference,
    ticket_file: Annotated[
        Path | None, Option(metavar="FILE", help="Read the ticket from a file.")
    ] = None,
    data_dir: DataDir = None,
    listen: Listen = _EVERYWHERE,
    peers: Peers = None,
    name: Name = None,
    weights_dir: WeightsDir = None,
) -> None:
    """Run a peer, which follows the trainer's newest version."""
    if ticket is not None and ticket_file:
        raise UsageError("Give the ticket as an argument or with --ticket-file, not both.")
    if ticket and os.path.lexists(ticket):
        raise UsageError(f"{ticket} is a file. To read the ticket from it, use --ticket-file.")
    if ticket is None:
        ticket = _read(ticket_file) if ticket_file else os.environ.get("PULSENET_TICKET") or None
    decoded = None if ticket is None else decode_ticket(ticket)
    _run("inference", decoded, data_dir, listen, peers, name, weights_dir, None)


def invite(
    name: Annotated[
        str | None, Option("--name", help="A name for the invitation.", show_default="generated")
    ] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Print a ticket. Any number of hosts may share it, and all can read the weights."""
    if name is not None:
        check_name(name)
    request = control.Invite(name)
    invited = Client(data_dir).call(request, control.Invited, startup=BRIEF_STARTUP_SECONDS)
    terminal.result(as_json, {"name": invited.name, "ticket": invited.ticket}, [invited.ticket])


def _read(ticket_file: Path) -> str:
    with ticket_file.open("rb") as file:
        data = file.read(4 * limits.TICKET_LENGTH)
    # PowerShell saves a command's output as UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8", errors="replace")


def _run(
    role: Role,
    ticket: Ticket | None,
    data_dir: Path | None,
    listen: str,
    peers: list[str] | None,
    name: str | None,
    weights_dir: Path | None,
    anchor_every: int | None,
) -> None:
    address, folder = parse_listen(listen), data_folder(data_dir)

    from pulsenet._store.home import default_name
    from pulsenet_daemon import running
    from pulsenet_daemon.settings import Settings

    settings = Settings(
        role=role,
        name=default_name() if name is None else name,
        data_dir=folder,
        weights_dir=(weights_dir or folder / "weights").resolve(),
        peers=tuple(peers or ()),
        anchor_every=anchor_every,
    )

    def greet(status: control.Status) -> None:
        where = f" --data-dir {shlex.quote(str(folder))}" if data_dir else ""
        terminal.note(
            f"{status.name} is running as {role}, on channel {status.channel[:8]}.",
            *(f"Address: {address}" for address in status.addresses),
            f"Weights: {settings.weights_dir / 'current'}",
        )
        if role == "trainer":
            terminal.note(
                f"To add a peer, get a ticket here:  pulsenet invite{where}",
                "Then run this on the peer's host:  pulsenet join --role inference TICKET",
            )

    terminal.start_logging()
    with terminal.ProgressBar() as bar:
        running.run(settings, ticket, address, greet, bar.show)
