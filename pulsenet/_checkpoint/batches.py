"""Decode a vast JSON map in batches of entries, so that it is never in memory as a whole.

A cut is only a guess, which the decoder proves: if the text before it is a map once a brace is
added, then the cut lies between two entries.
"""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from pulsenet._format import limits

_LEAST_BYTES = 64 << 10

Read = Callable[[int, int], bytes]  # Given an offset and a size.
T = TypeVar("T")


def batches(read: Read, size: int, decode: Callable[[bytes], T], end: bytes) -> Iterator[T]:
    """The map in `size` bytes, as smaller maps. `end` is the last character of each value."""
    gap = re.compile(re.escape(end) + rb'\s*,(?=\s*")')
    at, span = 0, _LEAST_BYTES
    while at < size:
        text = read(at, min(span, size - at))
        is_last = at + len(text) == size
        try:
            if is_last:
                used, closing = len(text), b""
            elif cut := gap.search(text, len(text) * 15 // 16) or gap.search(text):
                text, used, closing = text[: cut.end() - 1], cut.end(), b"}"
            else:
                raise msgspec.DecodeError(f"an entry passes the limit of {span:,} bytes")
            batch = decode(b"".join((b"{" if at else b"", text, closing)))
        except msgspec.DecodeError as error:
            is_sure = is_last or isinstance(error, msgspec.ValidationError)
            if is_sure or span >= limits.NEW_ENTRY_BYTES:
                raise
            span = min(2 * span, limits.NEW_ENTRY_BYTES)
        else:
            yield batch
            at, span = at + used, _LEAST_BYTES
