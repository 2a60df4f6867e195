"""The commands that run a node."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pulsenet._checkpoint.selection import main_snapshot
from pulsenet._disk.control_socket import data_folder
from pulsenet._disk.files import given_path, read_text
from pulsenet._errors import UsageError
from pulsenet._format import control, limits
from pulsenet._format.ticket import Ticket, decode_ticket
from pulsenet._format.wire import Role
from pulsenet_cli import terminal
from pulsenet_cli.options import DEFAULT_PORT, DataDir, parse_place
from pulsenet_cli.units import parse_duration, parse_rate, parse_size

_EVERYWHERE = f"0.0.0.0:{DEFAULT_PORT}"

Listen = Annotated[str, Option(metavar="HOST:PORT", help="Port 0 picks a free one.")]
Peers = Annotated[
    list[str] | None,
    Option("--peer", metavar="MULTIADDR", help="Another member to dial. May be repeated."),
]
Advertise = Annotated[
    list[str] | None,
    Option(
        metavar="HOST:PORT",
        help="Where others reach this node, such as a port mapping. May be repeated.",
        show_default="the addresses that it listens on",
    ),
]
Mdns = Annotated[bool, Option("--mdns", help="Also find members on the local network, by mDNS.")]
MaxUpload = Annotated[
    str | None,
    Option(metavar="RATE", help="Send weights no faster than this, such as 200Mbit or 25MB/s."),
]
MaxDisk = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The most that the data and weights folders take together, such as 60GB. "
        "It must be a little over twice the model.",
        show_default="4.5 times the model",
    ),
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
    relay = "relay"


def serve(
    role: Annotated[ServeRole, Option(help="For a peer, use `pulsenet join`.")] = ServeRole.trainer,
    base: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="The starting model. It becomes version 1, and supplies the config and tokenizer "
            "that later checkpoints lack.",
        ),
    ] = None,
    data_dir: DataDir = None,
    listen: Listen = _EVERYWHERE,
    advertise: Advertise = None,
    peers: Peers = None,
    mdns: Mdns = False,
    max_upload: MaxUpload = None,
    max_disk: MaxDisk = None,
    name: Name = None,
    weights_dir: WeightsDir = None,
    anchor_every: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Keep every Nth version whole.", show_default="up to 50"),
    ] = None,
    key_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Keep the channel's keys here too, so that another host can take over. "
            "It is made if it does not exist.",
        ),
    ] = None,
    recover: Annotated[
        bool,
        Option("--recover", help="Recover when that is needed, for a job that may be rescheduled."),
    ] = False,
    refuse_nonfinite: Annotated[
        bool, Option("--refuse-nonfinite", help="Publish no weights that became NaN or infinite.")
    ] = False,
) -> None:
    """Run the trainer's node. The first run creates the channel, unless the key file has one."""
    _run(
        "trainer",
        None,
        data_dir=data_dir,
        listen=listen,
        advertise=advertise,
        peers=peers,
        mdns=mdns,
        max_upload=max_upload,
        max_disk=max_disk,
        name=name,
        weights_dir=weights_dir,
        anchor_every=anchor_every,
        base=base,
        key_file=key_file,
        recover=recover,
        refuse_nonfinite=refuse_nonfinite,
    )


def join(
    ticket: Annotated[
        str | None,
        Argument(
            help="From `pulsenet invite`. It is remembered.",
            show_default="PULSENET_TICKET",
        ),
    ] = None,
    role: Annotated[
        JoinRole, Option(help="A relay only stores and forwards, and no wait counts it.")
    ] = JoinRole.inference,
    ticket_file: Annotated[
        Path | None, Option(metavar="FILE", help="Read the ticket from a file.")
    ] = None,
    seed: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="A local copy of the starting model. It is only read."),
    ] = None,
    hook: Annotated[
        str | None,
        Option(
            "--exec",
            metavar="CMD",
            help="A shell command that loads the folder in PULSENET_PATH into an engine. "
            "A version counts as served once it exits with 0.",
        ),
    ] = None,
    hook_timeout: Annotated[
        str, Option("--exec-timeout", metavar="DURATION", help="Stop it and try again after this.")
    ] = "10m",
    data_dir: DataDir = None,
    listen: Listen = _EVERYWHERE,
    advertise: Advertise = None,
    peers: Peers = None,
    mdns: Mdns = False,
    max_upload: MaxUpload = None,
    max_disk: MaxDisk = None,
    name: Name = None,
    weights_dir: WeightsDir = None,
) -> None:
    """Run a peer, which follows the trainer's newest version."""
    if hook and role is JoinRole.relay:
        raise UsageError("A relay has no engine. Leave out --exec, or use --role inference.")
    if ticket is not None and ticket_file:
        raise UsageError("Give the ticket as an argument or with --ticket-file, not both.")
    if ticket and os.path.lexists(ticket):
        raise UsageError(f"{ticket} is a file. To read the ticket from it, use --ticket-file.")
    if ticket_file:
        ticket = read_text(ticket_file, 4 * limits.TICKET_LENGTH)
    elif ticket is None:
        ticket = os.environ.get("PULSENET_TICKET") or None
    decoded = None if ticket is None else decode_ticket(ticket)
    _run(
        role.value,
        decoded,
        data_dir=data_dir,
        listen=listen,
        advertise=advertise,
        peers=peers,
        mdns=mdns,
        max_upload=max_upload,
        max_disk=max_disk,
        name=name,
        weights_dir=weights_dir,
        seed=seed,
        hook=hook,
        hook_seconds=parse_duration("--exec-timeout", hook_timeout),
    )


def _run(
    role: Role,
    ticket: Ticket | None,
    *,
    data_dir: Path | None,
    listen: str,
    advertise: list[str] | None,
    peers: list[str] | None,
    mdns: bool,
    max_upload: str | None,
    max_disk: str | None,
    name: str | None,
    weights_dir: Path | None,
    anchor_every: int | None = None,
    base: Path | None = None,
    key_file: Path | None = None,
    recover: bool = False,
    refuse_nonfinite: bool = False,
    seed: Path | None = None,
    hook: str | None = None,
    hook_seconds: float = 0,
) -> None:
    address, folder = parse_place("--listen", listen, "0.0.0.0"), data_folder(data_dir)
    advertised = [parse_place("--advertise", each, "203.0.113.5") for each in advertise or ()]
    if len(advertised) > limits.ADDRESSES // 2:
        raise UsageError(f"--advertise takes at most {limits.ADDRESSES // 2} addresses.")
    rate = None if max_upload is None else parse_rate("--max-upload", max_upload)
    disk = None if max_disk is None else parse_size("--max-disk", max_disk)

    from pulsenet._store.home import default_name
    from pulsenet_daemon import running
    from pulsenet_daemon.settings import Settings

    settings = Settings(
        role=role,
        name=default_name() if name is None else name,
        data_dir=folder,
        weights_dir=given_path(weights_dir or folder / "weights").resolve(),
        peers=tuple(peers or ()),
        advertised=tuple(advertised),
        mdns=mdns,
        max_upload=rate,
        max_disk=disk,
        anchor_every=anchor_every,
        base=base and main_snapshot(given_path(base)),
        key_file=key_file and given_path(key_file).absolute(),
        recover=recover,
        refuse_nonfinite=refuse_nonfinite,
        seed=seed and given_path(seed),
        hook=hook,
        hook_seconds=hook_seconds,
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
