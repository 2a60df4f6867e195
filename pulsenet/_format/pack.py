"""A pack: the payloads of a bundle's segments in one file, which is named by its index's hash."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pulsenet._format.hashing import HASH_BYTES

COUNT = struct.Struct("<I")
ENTRY = struct.Struct(f"<{HASH_BYTES}sIIIQ")

checksum = xxh3_64_intdigest  # Of a payload. It shows decay without the cost of unpacking.


class Packed(NamedTuple):
    hash: bytes
    size: int  # Of the plain bytes.
    payload: bytes


class Entry(NamedTuple):
    hash: bytes
    size: int
    offset: int  # Of the payload, in the file.
    length: int
    checksum: int


def index_of(segments: Sequence[Packed]) -> bytes:
    parts, offset = [COUNT.pack(len(segments))], COUNT.size + ENTRY.size * len(segments)
    for segment_hash, size, payload in segments:
        parts.append(ENTRY.pack(segment_hash, size, offset, len(payload), checksum(payload)))
        offset += len(payload)
    return b"".join(parts)


def entries_in(index: bytes) -> Iterator[Entry]:
    return map(Entry._make, ENTRY.iter_unpack(index[COUNT.size :]))


def entry_for(index: bytes, segment_hash: bytes) -> Entry:
    return Entry._make(ENTRY.unpack_from(index, index.index(segment_hash)))
