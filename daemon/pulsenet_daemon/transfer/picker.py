"""Which pieces of a download to ask each neighbour for. Sets of pieces are bitsets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pulsenet._format.bitsets import any_of

_GRACE_SECONDS = 1
_SLOWER = 4  # How many times slower than another a neighbour may be, and still be used.
_PIECES_AHEAD = 20  # How many pieces share the links with one on its way through the swarm.
_LOW_RATE = 100_000  # Bytes a second. Until it is measured, a link is taken to be this slow.


@dataclass(eq=False, kw_only=True)
class Provider:
    """A neighbour as the picker sees it, for one download."""

    offer: int  # The wanted pieces that it has.
    asked: int = 0  # Those on their way from it.
    is_near: bool = False
    is_trainer: bool = False
    is_spared: bool = False  # Others are expected to bring its pieces, over a cheaper link.
    rate: float | None = None  # Bytes a second.
    reply_bytes: int = 0  # Its present or its last reply, whichever is slower.
    reply_seconds: float = 0

    def outruns(self, other: "Provider", unmeasured: float = _LOW_RATE) -> bool:
        expected = other.reply_bytes / (self.rate or unmeasured)
        return other.reply_seconds > _GRACE_SECONDS + _SLOWER * expected

    def is_cheaper_than(self, other: "Provider") -> bool:
        return self._cost < other._cost

    @property
    def _cost(self) -> tuple[bool, bool, bool]:
        return self.is_spared, not self.is_near, self.is_trainer


def askable(provider: Provider, providers: Iterable[Provider]) -> int:
    """The pieces to request from a provider by number."""
    pieces, held_up = provider.offer & ~provider.asked, 0
    for other in providers:
        if other is provider:
            continue
        if not provider.outruns(
            other
        ):  # Otherwise a duplicate request is worth it, as in endgame mode.
            pieces &= ~other.asked
        if provider.outruns(other, unmeasured=math.inf):
            held_up |= other.offer
        elif other.outruns(provider) or other.is_cheaper_than(provider):
            pieces &= ~other.offer
    return pieces & held_up if provider.is_spared else pieces


def unspread(trainer: Provider, providers: Iterable[Provider]) -> int:
    """The pieces that the trainer may super-seed, since no other provider has them."""
    pieces = trainer.offer
    for other in providers:
        pieces &= ~other.asked if other.is_spared else ~(other.asked | other.offer)
    return pieces


def rarest(pieces: int, providers: Iterable[Provider]) -> int:
    """Rarest first: a random one of the pieces that the fewest providers have."""
    once = twice = thrice = 0
    for provider in providers:
        thrice |= twice & provider.offer
        twice |= once & provider.offer
        once |= provider.offer
    return any_of(pieces & ~twice or pieces & ~thrice or pieces)


def patience(piece_bytes: int, rate: float = 0) -> float:
    """The seconds in which a piece should come round through others, if pieces come at `rate`."""
    return 2 * _GRACE_SECONDS + piece_bytes / max(rate / _PIECES_AHEAD, _LOW_RATE)
