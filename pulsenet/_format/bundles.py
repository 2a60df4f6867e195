"""Bundles: small segments that share a request or a file, as one each would cost too much."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._format.bitsets import bits_of, lowest, numbers_in
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.wire import PIECES_PER_MESSAGE

MOST_BYTES = 1 << 20
ENTRY_BYTES = 64  # What a segment counts for beside its own bytes, which covers all framing.
_FEWEST = 64  # In a model, so that a swarm has enough to trade, and damage costs little.
_ENTRY = struct.Struct(">II")  # In a reply: the piece's number, and its length.


class Bundle(NamedTuple):
    segments: list[Segment]
    size: int

    def shares_of(self, data: memoryview) -> Iterator[tuple[Segment, memoryview]]:
        """Each segment with its own part of a buffer that holds them end to end."""
        for segment in self.segments:
            yield segment, data[: segment.size]
            data = data[segment.size :]


def bundle_bytes(layout: Layout) -> int:
    return min(MOST_BYTES, layout.dense_bytes // _FEWEST)


def bundled(segments: Iterable[Segment], most: int) -> list[Bundle]:
    """The segments in order, in bundles of up to `most` bytes. A larger one is alone."""
    groups, room = list[list[Segment]](), 0
    for segment in segments:
        if (room := room - segment.size - ENTRY_BYTES) < 0:
            groups.append([])
            room = most - segment.size - ENTRY_BYTES
        groups[-1].append(segment)
    return [Bundle(group, sum(segment.size for segment in group)) for group in groups]


def first_bundle(pieces: int, size_of: Callable[[int], int], most: int) -> int:
    """The lowest of a set of pieces, and as many of the next as fit in `most` bytes with it."""
    first, chosen = lowest(pieces), list[int]()
    for offset in numbers_in(pieces >> first & (1 << PIECES_PER_MESSAGE) - 1):
        if (most := most - size_of(first + offset) - ENTRY_BYTES) < 0 and chosen:
            break
        chosen.append(offset)
    return bits_of(chosen) << first


def encode_reply(payloads: Mapping[int, bytes]) -> bytes:
    entries = ((_ENTRY.pack(piece, len(each)), each) for piece, each in payloads.items())
    return b"".join(part for entry in entries for part in entry)


def decode_reply(reply: bytes) -> Iterator[tuple[int, bytes]]:
    end, last = 0, -1
    while end < len(reply):
        if (start := end + _ENTRY.size) <= len(reply):
            piece, length = _ENTRY.unpack_from(reply, end)
        if start > len(reply) or (end := start + length) > len(reply):
            raise BadDataError("A bundle ends inside a piece.")
        if piece <= last or not length:
            raise BadDataError("A bundle has a piece that is empty, or out of order.")
        yield (last := piece), reply[start:end]
