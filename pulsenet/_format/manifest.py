"""A manifest: a layout and the hash of each segment. Its own hash names a version's bytes."""

import struct
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format.hashing import HASH_BYTES, digest, nth_hash
from pulsenet._format.layout import Layout, Segment, decode_layout

_MAGIC, _FORMAT = b"pulseman", 1
_HEADER = struct.Struct("<8sII")  # Magic, format, length of the layout.


@dataclass(frozen=True, eq=False)
class Manifest:
    layout: Layout
    hashes: bytes

    @cached_property
    def state(self) -> bytes:
        return digest(self.encode())

    def hash_of(self, segment: Segment) -> bytes:
        return nth_hash(self.hashes, segment.number)

    def hashes_in(self, files: Collection[str]) -> tuple[tuple[str, bytes], ...]:
        """The hash of each segment of these files, with its file's name."""
        return tuple((s.file, self.hash_of(s)) for s in self.layout.segments if s.file in files)

    def are_alike(self, tensors: Collection[str], files: Collection[str]) -> bool:
        """Whether the named tensors in these files all have the same bytes."""
        hashes = dict.fromkeys(tensors, b"")
        for segment in self.layout.segments:
            if segment.tensor and segment.tensor.name in hashes and segment.file in files:
                hashes[segment.tensor.name] += self.hash_of(segment)
        return len(set(hashes.values())) <= 1

    def find(self, segment_hash: bytes) -> Segment | None:
        number = self._numbers.get(segment_hash)
        return None if number is None else self.layout.segments[number]

    @cached_property
    def _numbers(self) -> dict[bytes, int]:
        return {self.hash_of(segment): segment.number for segment in self.layout.segments}

    @staticmethod
    def size_of(layout: Layout) -> int:
        return _HEADER.size + len(layout.encoded) + HASH_BYTES * layout.segment_count

    def encode(self) -> bytes:
        layout = self.layout.encoded
        return b"".join((_HEADER.pack(_MAGIC, _FORMAT, len(layout)), layout, self.hashes))


def decode_manifest(data: bytes) -> Manifest:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise BadDataError("A manifest is malformed.")
    _, version, layout_length = _HEADER.unpack_from(data)
    if version > _FORMAT:
        raise NewerFormatError("A manifest")
    if version != _FORMAT:
        raise BadDataError("A manifest is malformed.")
    end = _HEADER.size + layout_length
    layout = decode_layout(data[_HEADER.size : end])
    if len(data) - end != layout.segment_count * HASH_BYTES:
        raise BadDataError("A manifest has the wrong number of hashes.")
    return Manifest(layout, data[end:])
