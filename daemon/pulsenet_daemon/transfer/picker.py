"""Which pieces of a download to ask each neighbour for. Sets of pieces are bitsets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pulsenet._format.bitsets import any_of

_GRACE_SECONDS = 1
_SLOWER = 4  # How many times slower than another a neighbour may be, and still be used.
_PIECES_AHEAD = 20  # That share the links with one piece on its way through the swarm.
_LOW_RATE = 100_000  # Bytes a second. Until it is measured, a link is taken to be this slow.


@dataclass(eq=False, kw_only=True)
class Provider:
    offer: int  # The wanted pieces that it has.
    asked: int = 0  # Those on their way from it.
    is_near: bool = False
    is_trainer: bool = False
    is_spared: bool = False  # Others are expected to bring what it has, over a less precious link.
    rate: float | None = None  # Bytes a second.
    reply_bytes: int = 0  # Its present or its last reply, whichever is slower.
    reply_seconds: float = 0

    def outruns(self, other: "Provider", unmeasured: float = _LOW_RATE) -> bool:
        expected = other.reply_bytes / (self.rate or unmeasured)
        return other.reply_seconds > _GRACE_SECONDS + _SLOWER * expected

    def is_handier_than(self, other: "Provider") -> bool:
        return self._burden < other._burden

    @property
    def _burden(self) -> tuple[bool, bool, bool]:
        return self.is_spared, not self.is_near, self.is_trainer


def askable(provider: Provider, providers: Iterable[Provider]) -> int:
    """The pieces to ask it for by number."""
    pieces, held_up = provider.offer & ~provider.asked, 0
    for other in providers:
        if other is provider:
            continue
        if not provider.outruns(other):  # Otherwise they are worth asking for twice.
            pieces &= ~other.asked
        if provider.outruns(other, unmeasured=math.inf):
            held_up |= other.offer
        elif other.outruns(provider) or other.is_handier_than(provider):
            pieces &= ~other.offer
    return pieces & held_up if provider.is_spared else pieces


def unspread(trainer: Provider, providers: Iterable[Provider]) -> int:
    """The pieces that the trainer may choose from, since nobody else at hand has them."""
    pieces = trainer.offer
    for other in providers:
        pieces &= ~other.asked if other.is_spared else ~(other.asked | other.offer)
    return pieces


def rarest(pieces: int, providers: Iterable[Provider]) -> int:
    """One of the pieces that fewest neighbours have, so that it is worth passing on."""
    once = twice = thrice = 0
    for provider in providers:
        thrice |= twice & provider.offer
        twice |= once & provider.offer
        once |= provider.offer
    return any_of(pieces & ~twice or pieces & ~thrice or pieces)


def patience(piece_bytes: int, rate: float = 0) -> float:
    """The seconds in which a piece should come round through others, if pieces come at `rate`."""
    return 2 * _GRACE_SECONDS + piece_bytes / max(rate / _PIECES_AHEAD, _LOW_RATE)
