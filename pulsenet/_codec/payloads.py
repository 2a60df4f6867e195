"""Choose a codec for a segment, and name it in the payload's first byte."""

import numpy as np

from pulsenet._codec import planes, sparse
from pulsenet._codec.jit import UNSIGNED, Array
from pulsenet._codec.sparse import WordFormat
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
_WORD_FORMATS = {
    0x30: WordFormat(width=2, shift=7, mask=0xFF),
    0x31: WordFormat(width=2, shift=10, mask=0x1F),
    0x32: WordFormat(width=4, shift=23, mask=0xFF),
    0x33: WordFormat(width=1, shift=3, mask=0x0F),
    0x34: WordFormat(width=1, shift=2, mask=0x1F),
    0x35: WordFormat(width=1, shift=0, mask=0xFF),
}
_PLANE_WIDTHS = {codec: width for width, codec in [*_PLANES.items(), *_DIFFERENCES.items()]}
# Planes that beat raw hold at least the codec, one length, and the shortest frame of zstd.
_SHORTEST_PLANES = 14
_SAMPLE_WORDS = 4096


def pack(data: memoryview, dtype: str | None) -> bytes:
    return _as_planes(data, dtype, len(data)) or _payload(_RAW, data)


def encode(old: memoryview, new: memoryview, dtype: str | None) -> tuple[bytes, int]:
    if len(old) != len(new):
        raise ValueError(f"Cannot compare {len(old)} bytes with {len(new)}.")
    width = _width(dtype)
    before, after = _words(old, width), _words(new, width)
    payload = None
    if dtype in _SPARSE and (coded := sparse.encode(before, after, _WORD_FORMATS[_SPARSE[dtype]])):
        body, changed = coded
        payload = _payload(_SPARSE[dtype], *body)
    else:
        changed = _count_changed(before, after, dtype)
    if not changed:
        return _payload(_UNCHANGED), 0
    if payload and len(payload) < _SHORTEST_PLANES < len(new):
        return payload, changed

    if not payload and dtype and 4 * changed > 3 * after.size and _are_unrelated(before, after):
        return pack(new, dtype), changed

    # Large steps do not suit the sparse code, and then byte planes sometimes win.
    if not payload or len(payload) > len(new) // 4:
        dense = _payload(_DIFFERENCES[width], planes.encode(before, after, is_file=dtype is None))
        payload = min(payload or dense, dense, key=len)
    if len(payload) > len(new):
        return pack(new, dtype), changed
    if dtype is None or len(payload) > planes.least_size(new, width):
        payload = _as_planes(new, dtype, len(payload)) or payload
    return payload, changed


def decode(payload: memoryview, segment: memoryview) -> None:
    if not payload:
        raise BadDataError("A payload is empty.")
    codec, body = payload[0], np.frombuffer(payload, np.uint8)[1:]
    if word_format := _WORD_FORMATS.get(codec):
        sparse.decode(body, _words(segment, word_format.width), word_format)
    elif width := _PLANE_WIDTHS.get(codec):
        planes.decode(body, _words(segment, width), relative=codec == _DIFFERENCES[width])
    elif codec not in (_RAW, _UNCHANGED):
        raise NewerFormatError(f"A payload in codec {codec:#04x}")
    elif len(body) != (len(segment) if codec == _RAW else 0):
        raise BadDataError("A payload is not of the length that its segment calls for.")
    elif codec == _RAW:
        _words(segment, 1)[:] = body


def trace(payload: memoryview, segment: memoryview, width: int) -> tuple[Array, Array, Array]:
    words, word_format = _words(segment, width), _WORD_FORMATS.get(payload[0]) if payload else None
    if not word_format or word_format.width != width:  # The other codecs name no positions.
        before = words.copy()
        decode(payload, segment)
        indices = np.flatnonzero(before != words)
        return indices.astype("<u4"), before[indices], words[indices]
    logs: list[Array] = []
    sparse.decode(np.frombuffer(payload, np.uint8)[1:], words, word_format, logs)
    log = np.concatenate(logs) if logs[1:] else logs[0]
    log.sort()
    indices = log.view(np.int64) >> 32
    new = words[indices]
    return indices.astype("<u4"), new - log.astype(words.dtype), new


def stands_alone(payload: bytes) -> bool:
    return bool(payload) and payload[0] in (_RAW, *_PLANES.values())


def _as_planes(data: memoryview, dtype: str | None, most: int) -> bytes | None:
    """A standalone payload of byte planes, or None if it takes over `most` bytes."""
    if len(data) < _SHORTEST_PLANES:
        return None
    words = _words(data, _width(dtype))
    body = planes.encode(None, words, is_file=dtype is None, enough=most)
    return _payload(_PLANES[words.itemsize], body) if len(body) < most else None


def _are_unrelated(old: Array, new: Array) -> bool:
    """Whether a sample shows that the old words are no help. That spares coding both ways."""
    stride = new.size // _SAMPLE_WORDS | 1
    if stride < 8:  # A sample this large would spare little.
        return False
    old, new = old[::stride].copy(), new[::stride].copy()
    relative, alone = (len(planes.encode(base, new, is_file=False)) for base in (old, None))
    return relative > 0.97 * alone


def _count_changed(old: Array, new: Array, dtype: str | None) -> int:
    bits = BITS[dtype] if dtype else 8
    # Three bytes hold whole elements of each narrow type, lowest bits first.
    total, chunk = 0, 3 << 16
    for start in range(0, old.size, chunk):
        before, after = old[start : start + chunk], new[start : start + chunk]
        if bits >= 8:
            total += int(np.count_nonzero(before != after))
            continue
        flips = np.pad(before ^ after, (0, -before.size % 3)).reshape(-1, 3).astype(np.uint32)
        groups = flips[:, 0] | flips[:, 1] << 8 | flips[:, 2] << 16
        for at in range(0, 24, bits):
            total += int(np.count_nonzero(groups >> at & (1 << bits) - 1))
    return total


def _width(dtype: str | None) -> int:
    return 1 if dtype is None else max(BITS[dtype] // 8, 1)


def _words(data: memoryview, width: int) -> Array:
    if len(data) % width:
        raise BadDataError(f"A segment of {len(data)} bytes cannot hold words of {width}.")
    return np.frombuffer(data, UNSIGNED[width])


def _payload(codec: int, *pieces: bytes | memoryview) -> bytes:
    return b"".join((bytes((codec,)), *pieces))
