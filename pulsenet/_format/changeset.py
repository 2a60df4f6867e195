"""What sharded ranks hand their node in place of a whole file: its deltas, and their check.

It is made for one publish, and never stored or sent to another node.
"""

import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsenet._errors import BadDataError
from pulsenet._format import limits

_HEADER = struct.Struct("<32sII")  # The base, the bytes in a word, and how many segments.
_SEGMENT = np.dtype([("checksum", "<u8"), ("is_replaced", "<u8")])
_RADIX = np.uint64(0x9E3779B97F4A7C15)  # It is 5 modulo 8, so its powers take longest to repeat.
_ROW_WORDS = 1 << 12


class Changeset(NamedTuple):
    base: bytes  # The state that the deltas start from.
    word: int  # In bytes, for `checksum`.
    checksums: NDArray[np.uint64]  # Of each new segment of the file.
    replaced: NDArray[np.bool_]  # For each, whether its deltas leave changes out.

    def encode(self) -> bytes:
        """The bytes that come before the list of deltas."""
        table = np.empty(len(self.checksums), _SEGMENT)
        table["checksum"], table["is_replaced"] = self.checksums, self.replaced
        return _HEADER.pack(self.base, self.word, len(table)) + table.tobytes()


def decode_changeset(data: memoryview) -> tuple[Changeset, memoryview]:
    """The changeset, and the list of deltas after it."""
    if len(data) >= _HEADER.size:
        base, word, count = _HEADER.unpack_from(data)
        if word in (1, 2, 4) and (end := _HEADER.size + count * _SEGMENT.itemsize) <= len(data):
            table = np.frombuffer(data[_HEADER.size : end], _SEGMENT)
            return Changeset(base, word, table["checksum"], table["is_replaced"] > 0), data[end:]
    raise BadDataError("The trainer's list of changes is malformed.")


def checksum(segment: memoryview, word: int) -> int:
    """The sum of each word times a radix to the power of its index, modulo 2**64.

    It is linear, so each rank sums its own parts, however they are cut. It shows a mistake, and is
    no proof against forgery.
    """
    words, keys = np.frombuffer(segment, f"<u{word}"), powers(word)
    whole = len(words) // _ROW_WORDS * _ROW_WORDS
    total = int(np.dot(words[whole:], keys[whole : len(words)]))
    if whole:  # One row's keys serve for all, and stay in cache.
        rows = np.einsum("rc,c->r", words[:whole].reshape(-1, _ROW_WORDS), keys[:_ROW_WORDS])
        total += int(np.dot(rows, keys[:whole:_ROW_WORDS]))
    return total % 2**64


@cache
def powers(word: int) -> NDArray[np.uint64]:
    """The key of each word in a segment."""
    keys = np.full(limits.SEGMENT_BYTES // word, _RADIX)
    keys[0] = 1
    return keys.cumprod(out=keys)


def shift(words: NDArray[Any]) -> NDArray[np.uint64]:
    """The factors that move sums by that many words, forwards or back."""
    factors: NDArray[np.uint64] = np.power(_RADIX, words.astype(np.uint64))
    return factors
