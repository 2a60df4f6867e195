"""The commands that run a node."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from pulsenet._checkpoint.selection import main_snapshot
from pulsenet._errors import UsageError
from pulsenet._format import control, limits
from pulsenet._format.ticket import Ticket, decode_ticket
from pulsenet._os.control_socket import data_folder
from pulsenet._os.files import read_text
from pulsenet_cli.config.flags import with_settings
from pulsenet_cli.config.settings import BUDGET, JOIN, SERVE
from pulsenet_cli.config.sources import Chosen, Source, chosen_budget
from pulsenet_cli.output import terminal

# The node's names for the settings that it does not call by their keys.
_FIELDS = {
    "peer": "peers",
    "advertise": "advertised",
    "engine": "engines",
    "engine-timeout": "engine_seconds",
    "exec": "hook",
    "exec-timeout": "hook_seconds",
}
_ENGINE_KEY_LENGTH = 8192
_NOT_FIELDS = "ticket", "ticket-file", "listen", "log-format", *(each.key for each in BUDGET)


@with_settings(SERVE)
def serve(chosen: Chosen) -> None:
    """Run the trainer's node. The first run creates the channel, unless the key file has one."""
    _run(chosen, None)


@with_settings(JOIN)
def join(chosen: Chosen) -> None:
    """Run a peer, which follows the trainer's newest version."""
    for engine in chosen["engine"], chosen["exec"]:
        if engine.value and chosen["role"].value == "relay":
            raise UsageError(
                f"A relay has no engine. Leave out {engine.origin}, or use --role inference."
            )
    urls = [url for _, url in chosen["engine"].value]
    for url in urls:
        if urls.count(url) > 1:
            raise UsageError(f"{chosen['engine'].origin} names {url} twice. Give it once.")
    _run(chosen, chosen_ticket(chosen))


def chosen_ticket(chosen: Chosen) -> Ticket | None:
    """The ticket and its file are one setting: the source that comes first decides."""
    inline, file = chosen["ticket"], chosen["ticket-file"]
    if inline.source == file.source:
        if inline.value is None:
            return None
        raise UsageError(f"Give {inline.origin} or {file.origin}, not both.")
    if file.source > inline.source:
        origin, text = str(file.value), read_text(file.value, 4 * limits.TICKET_LENGTH)
    elif os.path.lexists(inline.value):
        raise UsageError(
            f"{inline.value} is a file. To read the ticket from it, use --ticket-file."
        )
    else:
        origin, text = inline.origin, inline.value
    try:
        return decode_ticket(text)
    except UsageError as error:
        raise UsageError(f"{error} It came from {origin}.") from None


def chosen_folders(chosen: Chosen) -> tuple[Path, Path]:
    """The data folder and the weights folder."""
    data = data_folder(chosen["data-dir"].value)
    return data, (chosen["weights-dir"].value or data / "weights").resolve()


def _fields(chosen: Chosen) -> dict[str, Any]:
    from pulsenet._store.home import default_name

    if len(chosen["advertise"].value) > (most := limits.ADDRESSES // 2):
        raise UsageError(f"{chosen['advertise'].origin} takes at most {most} addresses.")
    fields = {
        _FIELDS.get(key, key.replace("-", "_")): choice.value
        for key, choice in chosen.items()
        if key not in _NOT_FIELDS and choice.value is not None
    }
    fields["data_dir"], fields["weights_dir"] = chosen_folders(chosen)
    if chosen["role"].value == "trainer":
        fields["budget"] = chosen_budget(chosen)
    fields.setdefault("name", default_name())
    for key, settle in (
        ("base", main_snapshot),
        ("key_file", Path.absolute),
        ("watch", Path.absolute),
    ):
        if key in fields:
            fields[key] = settle(fields[key])
    if key_file := fields.pop("engine_key_file", None):
        fields["engine_key"] = read_engine_key(key_file)
    return fields


def read_engine_key(path: Path) -> str:
    key = read_text(path, 4 * _ENGINE_KEY_LENGTH).removeprefix("\ufeff").strip()
    if not re.fullmatch(r"[!-~]+", key) or len(key) > _ENGINE_KEY_LENGTH:
        raise UsageError(
            f"{path} must hold the engine's key alone, as one word of up to "
            f"{_ENGINE_KEY_LENGTH:,} ASCII characters. Correct it."
        )
    return key


def _run(chosen: Chosen, ticket: Ticket | None) -> None:
    terminal.start_logging(chosen["log-format"].value)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Also for a node that is starting.
    fields = _fields(chosen)

    from pulsenet_daemon import process
    from pulsenet_daemon.settings import Settings

    settings = Settings(**fields)

    def greet(status: control.Status) -> None:
        lines = [
            f"{status.name} is running as {settings.role}, on channel {status.channel[:8]}.",
            *(f"Address: {address}" for address in status.addresses),
            f"Weights: {settings.weights_dir / 'current'}",
        ]
        if settings.role == "trainer":
            is_default = chosen["data-dir"].source is Source.DEFAULT
            where = "" if is_default else f" --data-dir {shlex.quote(str(settings.data_dir))}"
            lines += [
                f"To add a peer, get a ticket here:  pulsenet invite{where}",
                "Then run this on the peer's host:  pulsenet join --role inference TICKET",
            ]
        terminal.note(*lines)

    with terminal.ProgressBar() as bar:
        process.run(settings, ticket, chosen["listen"].value, greet, bar.show)
