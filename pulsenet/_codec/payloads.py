"""Choose a codec for a segment, and name it in the payload's first byte."""

import numpy as np

from pulsenet._codec import planes, sparse
from pulsenet._codec.jit import UNSIGNED, Array
from pulsenet._codec.sparse import Layout
from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format.dtypes import BITS

_RAW = 0x00
_UNCHANGED = 0x01
_PLANES = {1: 0x10, 2: 0x11, 4: 0x12, 8: 0x13}  # By the width of a word.
_DIFFERENCES = {1: 0x20, 2: 0x21, 4: 0x22, 8: 0x23}
_SPARSE = {
    "BF16": 0x30,
    "F16": 0x31,
    "F32": 0x32,
    "F8_E4M3": 0x33,
    "F8_E4M3FNUZ": 0x33,
    "F8_E5M2": 0x34,
    "F8_E5M2FNUZ": 0x34,
    "F8_E8M0": 0x35,
}
_LAYOUTS = {
    0x30: Layout(width=2, shift=7, mask=0xFF),
    0x31: Layout(width=2, shift=10, mask=0x1F),
    0x32: Layout(width=4, shift=23, mask=0xFF),
    0x33: Layout(width=1, shift=3, mask=0x0F),
    0x34: Layout(width=1, shift=2, mask=0x1F),
    0x35: Layout(width=1, shift=0, mask=0xFF),
}
_PLANE_WIDTHS = {
    codec: width for table in (_PLANES, _DIFFERENCES) for width, codec in table.items()
}
_SHORTEST_PLANES = 14  # The codec, one length, and the least that zstd makes of anything.


def pack(data: memoryview, dtype: str | None) -> bytes:
    if len(data) >= _SHORTEST_PLANES:
        words = _words(data, _width(dtype))
        pieces = planes.encode(None, words, is_file=dtype is None)
        if sum(map(len, pieces)) < len(data):
            return _payload(_PLANES[words.itemsize], *pieces)
    return _payload(_RAW, data)


def encode(old: memoryview, new: memoryview, dtype: str | None) -> tuple[bytes, int]:
    if len(old) != len(new):
        raise ValueError(f"Cannot compare {len(old)} bytes with {len(new)}.")
    width = _width(dtype)
    before, after = _words(old, width), _words(new, width)
    if dtype in _SPARSE:
        codec = _SPARSE[dtype]
        body, changed = sparse.encode(before, after, _LAYOUTS[codec])
        payload = _payload(codec, *body)
    else:
        changed = _count_changed(before, after, dtype)
        pieces = planes.encode(before, after, is_file=dtype is None) if changed else []
        payload = _payload(_DIFFERENCES[width], *pieces)
    if not changed:
        return _payload(_UNCHANGED), 0
    return _or_packed(payload, new, dtype), changed


def decode(payload: memoryview, segment: memoryview) -> None:
    if not payload:
        raise BadDataError("A payload is empty.")
    codec, body = payload[0], payload[1:]
    if layout := _LAYOUTS.get(codec):
        sparse.decode(body, _words(segment, layout.width), layout)
    elif width := _PLANE_WIDTHS.get(codec):
        planes.decode(body, _words(segment, width), relative=codec == _DIFFERENCES[width])
    elif codec not in (_RAW, _UNCHANGED):
        raise NewerFormatError(f"A payload in codec {codec:#04x}")
    elif len(body) != (len(segment) if codec == _RAW else 0):
        raise BadDataError("A payload is not of the length that its segment calls for.")
    elif codec == _RAW:
        segment[:] = body


def _or_packed(payload: bytes, new: memoryview, dtype: str | None) -> bytes:
    """Return `pack(new)` if it is no longer. Mostly, packing just its start shows that it is."""
    if len(payload) < min(_SHORTEST_PLANES, len(new)):
        return payload
    size = 8 * (len(payload) // 2 + 64)
    while size < len(new):
        # The margin covers tables and luck, which favour the whole over its start.
        if len(pack(new[:size], dtype)) > 3 * len(payload) // 2 + 128:
            return payload
        size *= 4
    return min(pack(new, dtype), payload, key=len)


def _count_changed(old: Array, new: Array, dtype: str | None) -> int:
    return int(np.count_nonzero(old != new))


def _width(dtype: str | None) -> int:
    return 1 if dtype is None else max(BITS[dtype] // 8, 1)


def _words(data: memoryview, width: int) -> Array:
    if len(data) % width:
        raise BadDataError(f"A segment of {len(data)} bytes cannot hold words of {width}.")
    return np.frombuffer(data, UNSIGNED[width])


def _payload(codec: int, *pieces: bytes | memoryview) -> bytes:
    return b"".join((bytes((codec,)), *pieces))
