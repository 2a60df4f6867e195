"""When a trainer must recover before it signs, and the version that it then takes."""

import random
from dataclasses import dataclass

_LEAST_JUMP = 1000
_YEAR_2026 = 1_767_225_600  # Counted from here, a version fits in 32 bits.

_REMEDY = "Check that no other trainer uses this key, and run `pulsenet recover`."


@dataclass(frozen=True, kw_only=True)
class Knowledge:
    head: int  # The newest sound record here.
    taken: int  # The highest number that shows here, in a damaged record too.
    heard: int  # The newest that a peer, or the file beside the key, shows to be signed.
    is_unrecovered: bool


def objection(known: Knowledge) -> str | None:
    """Why the next number may have been signed already."""
    if known.is_unrecovered or known.heard > known.taken:
        return (
            "The key has been used outside this data folder, which is new or out of date, so "
            f"publishing could fork the chain. {_REMEDY}"
        )
    if known.head < known.taken:
        return (
            f"The record of version {known.taken} is damaged here, and its number must not be used "
            "again. Start a peer that has it, or run `pulsenet recover`."
        )
    return None


def version_after(highest: int, now: float) -> int:
    """A recovery's version, which is above all that are known and all that may be hidden.

    A run takes less than a step a second, so its numbers stay behind the clock. With a wrong
    clock, chance keeps two recoveries apart.
    """
    return max(int(now) - _YEAR_2026, highest + _LEAST_JUMP + random.randrange(_LEAST_JUMP))
