"""Where a node last ran, by which a copy of its data folder knows that it may be one.

A folder cannot tell a copy from a move, and two nodes with one id may never meet. But a new id
costs only the addresses that hold the old one, and after a move those are mostly dead anyway.
"""

from contextlib import suppress
from pathlib import Path

from pulsenet._format import messages
from pulsenet._os import files

PLACE = "place"


class Place(messages.Message, frozen=True):
    host: str
    inode: str  # Of the identity file. It is text because it may take all 64 bits.
    endpoints: tuple[str, ...]
    is_advertised: bool = False


def is_elsewhere(before: Place, now: Place) -> bool:
    """Whether a node may be a copy of the one that ran before.

    One change is usual: a new container, a restored backup, or a new address. A copy makes two.
    """
    is_readdressed = before.endpoints != now.endpoints
    if now.is_advertised and not is_readdressed:
        return False
    return (before.host != now.host) + (before.inode != now.inode) + is_readdressed > 1


def read_place(folder: Path) -> Place | None:
    return files.read_hint(folder / PLACE, Place)


def save_place(folder: Path, place: Place) -> None:
    if read_place(folder) != place:
        with suppress(OSError):  # A full disk must not stop the start.
            files.write_file(folder / PLACE, messages.encode(place))
