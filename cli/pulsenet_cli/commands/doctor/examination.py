"""What a check is given, and what it finds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pulsenet._format import control
from pulsenet._store import home
from pulsenet_cli.commands.node import chosen_ticket
from pulsenet_cli.config.sources import Chosen
from pulsenet_daemon.trainer import keyfile


class Finding(NamedTuple):
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None


@dataclass
class Examination:
    chosen: Chosen
    data: Path
    weights: Path
    node: control.Status | None = None
    model_bytes: int = 0

    def identity(self) -> home.Identity | None:
        """The identity that the node has or would start with, or None if it has no channel."""
        stored, ticket = home.stored_identity(self.data), chosen_ticket(self.chosen)
        is_trainer = self.chosen["role"].value == "trainer" or self.chosen["key-file"].value
        if is_trainer or (stored and stored.channel_secret):
            return keyfile.trainer_identity(self.data, self.chosen["key-file"].value)
        if ticket or stored or self.chosen["role"].value or (self.data / "store/records").exists():
            return home.peer_identity(self.data, None if self.node else ticket)
        return None


def failure(message: str) -> Finding:
    """A failed finding from an error, whose first sentence is the cause and the rest a remedy."""
    cause, *rest = re.split(r"(?<=\.) (?=[A-Z`])", message, maxsplit=1)
    return Finding("failed", cause, rest[0] if rest else "See the node's log.")
