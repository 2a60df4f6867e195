"""What the node needs of anything that serves its weights."""

from typing import NamedTuple, Protocol

import trio

from pulsenet._checkpoint.folder import Folder, Stamps
from pulsenet._errors import PulsenetError
from pulsenet._format.record import Record


class Version(NamedTuple):
    record: Record
    folder: Folder
    stamps: Stamps  # From before it was hashed.

    async def is_untouched(self) -> bool:
        return self.stamps == await trio.to_thread.run_sync(self.folder.stamps)


class Switched(NamedTuple):
    seconds: float  # For which the engine was held up.
    in_place: bool = False


class NotSwitchedError(PulsenetError):
    """The switch was not begun, so the engine has what it had."""


class InUseError(NotSwitchedError):
    """Someone else has the engine for now, and may leave any weights in it."""


class DownError(PulsenetError):
    """Nothing takes connections at the engine's address, so it serves nobody."""


class Engine(Protocol):
    name: str
    uses_previous: bool  # Whether the folder that it serves should stay, until the next switch.

    async def has(self, version: int | None) -> bool:
        """Whether the engine still serves that version. Raises if it cannot be asked."""

    async def notice(self, current: Folder) -> None:
        """Learn of a version that the engine is not there to take, and may be starting from."""

    async def switch(self, new: Version, lease: int, previous: Version | None) -> Switched:
        """Make the engine serve `new`. Any error but `NotSwitchedError` may leave mixed weights."""
