"""The weights that differ between two versions, as a node hands them to an engine's plug-in.

Unlike a patch, these are plain indices and values, so the reader needs no codec. They are written
for one switch, and never stored or sent.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsenet._errors import BadDataError, NewerFormatError

MAGIC = b"pulsechg\1\0\0\0\0\0\0\0"
_HEADER = struct.Struct("<IIQQ")  # Bytes of the name and of a weight; `start`; how many changes.
_ALIGNMENT = 8


class Delta(NamedTuple):
    """The changes to one segment. Values are bit patterns, as unsigned integers."""

    tensor: str
    start: int  # The segment's first weight, counted through the tensor.
    indices: NDArray[np.uint32]  # Counted from `start`, and rising.
    old: NDArray[Any]
    new: NDArray[Any]

    def encode(self) -> bytes:
        name = self.tensor.encode()
        header = _HEADER.pack(len(name), self.new.itemsize, self.start, len(self.indices))
        fields = name, self.indices.tobytes(), self.old.tobytes(), self.new.tobytes()
        return header + b"".join(field + bytes(-len(field) % _ALIGNMENT) for field in fields)


def decode_deltas(data: memoryview) -> Iterator[Delta]:
    """The deltas in `data`, whose arrays are views of it."""
    at = 0

    def take(size: int) -> memoryview:
        nonlocal at
        if len(field := data[at : at + size]) < size:
            raise BadDataError("The list of changes is cut short.")
        at += size + -size % _ALIGNMENT
        return field

    if take(len(MAGIC)) != MAGIC:
        raise NewerFormatError("The node's list of changes")
    while at < len(data):
        name_bytes, width, start, count = _HEADER.unpack(take(_HEADER.size))
        name, indices = str(take(name_bytes), "utf-8"), np.frombuffer(take(4 * count), "<u4")
        old, new = (np.frombuffer(take(width * count), f"<u{width}") for _ in range(2))
        yield Delta(name, start, indices, old, new)
