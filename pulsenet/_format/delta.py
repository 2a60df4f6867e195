"""The weights that differ between two versions, as they pass between processes of one host.

Unlike a patch, these are plain indices and values, so the reader needs no codec. They never
outlast the node, and are never sent to a peer.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsenet._errors import BadDataError, NewerFormatError

MAGIC = b"pulsechg\1\0\0\0\0\0\0\0"
_HEADER = struct.Struct("<IIQQ")  # Bytes of the name and of a weight; `start`; how many changes.
_ALIGNMENT = 8
_WORDS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}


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


def merged(steps: Sequence[Delta]) -> Delta:
    """The net change of one segment's consecutive deltas."""
    if len(steps) == 1:
        return steps[0]
    indices = np.concatenate([each.indices for each in steps])
    order = indices.argsort(kind="stable")
    indices = indices[order]
    is_bound = np.ones(len(indices) + 1, bool)
    is_bound[1:-1] = indices[1:] != indices[:-1]
    bounds = np.flatnonzero(is_bound)
    old = np.concatenate([each.old for each in steps])[order[bounds[:-1]]]
    new = np.concatenate([each.new for each in steps])[order[bounds[1:] - 1]]
    kept = np.flatnonzero(old != new)
    return steps[0]._replace(indices=indices[bounds[kept]], old=old[kept], new=new[kept])


def decode_delta(data: bytes | memoryview, at: int = 0) -> tuple[Delta, int]:
    """The delta at an offset, whose arrays are views of `data`, and the offset of the next."""
    try:
        name_bytes, width, start, count = _HEADER.unpack_from(data, at)
        at, words = at + _HEADER.size, _WORDS[width]
        name = str(data[at : at + name_bytes], "utf-8")
        at += name_bytes + -name_bytes % _ALIGNMENT
        indices = np.frombuffer(data, _WORDS[4], count, at)
        at += 4 * count + -4 * count % _ALIGNMENT
        size = width * count + -width * count % _ALIGNMENT
        old, new = (
            np.frombuffer(data, words, count, at),
            np.frombuffer(data, words, count, at + size),
        )
    except (struct.error, KeyError, ValueError, OverflowError) as error:
        raise BadDataError("The list of changes is malformed or cut short.") from error
    return Delta(name, start, indices, old, new), at + 2 * size


def decode_deltas(data: memoryview) -> Iterator[Delta]:
    """The deltas in `data`, whose arrays are views of it."""
    if len(data) < (at := len(MAGIC)):
        raise BadDataError("The list of changes is cut short.")
    if data[:at] != MAGIC:
        raise NewerFormatError("The node's list of changes")
    while at < len(data):
        delta, at = decode_delta(data, at)
        yield delta
