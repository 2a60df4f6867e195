"""The messages that neighbours exchange."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from pulsenet._format.hashing import Hash
from pulsenet._format.invitation import Name
from pulsenet._format.messages import Count, Message, Tagged
from pulsenet._format.record import Version
from pulsenet._format.ticket import Addresses

GREETING_BYTES = 16 << 10
REASON_LENGTH = 1000
RECORDS_PER_REPLY = 256
NOT_HELD = b""  # The reply to a request for something that the node lacks.

_MOST_LISTED = 64

Role = Literal["trainer", "inference"]
State = Literal["waiting", "syncing", "repairing", "current", "stuck"]
Reason = Annotated[str, Meta(max_length=REASON_LENGTH)]


class Hello(Tagged, frozen=True):
    invitation: bytes
    proof: bytes
    name: Name
    role: Name  # Any word, so that a later release can add roles.
    addresses: Addresses


class Refusal(Tagged, frozen=True):
    reason: Reason


class Holdings(Message, frozen=True):
    """The versions for which a node has a working copy, an anchor or a patch."""

    copies: Annotated[tuple[Version, ...], Meta(max_length=_MOST_LISTED)] = ()
    anchors: Annotated[tuple[Version, ...], Meta(max_length=_MOST_LISTED)] = ()
    patches: Annotated[tuple[tuple[Version, Version], ...], Meta(max_length=_MOST_LISTED)] = ()


def holdings_of(copies: Iterable[int], anchors: Iterable[int], patches: Iterable[int]) -> Holdings:
    held = set(patches)
    firsts = sorted(version for version in held if version - 1 not in held)
    lasts = sorted(version for version in held if version + 1 not in held)
    runs = tuple(zip(firsts, lasts, strict=True))
    return Holdings(tuple(copies), tuple(sorted(anchors))[-_MOST_LISTED:], runs[-_MOST_LISTED:])


class Report(Message, frozen=True):
    """A node's position. Only the head is signed, so the rest is advice."""

    state: Name
    holdings: Holdings
    reason: Reason | None = None
    version: Version | None = None
    serving: Version | None = None
    head: bytes | None = None  # A record, sent once on each stream.


class GetRecords(Tagged, frozen=True):
    first: Version
    last: Version


class Records(Message, frozen=True):
    records: Annotated[tuple[bytes, ...], Meta(max_length=RECORDS_PER_REPLY)]


class GetChunkList(Tagged, frozen=True):
    version: Version
    root: Hash


class GetChunk(Tagged, frozen=True):
    version: Version
    root: Hash
    chunk: Count


class GetSegment(Tagged, frozen=True):
    hash: Hash


Request = GetRecords | GetChunkList | GetChunk | GetSegment
