"""Code dense words as byte planes under zstd, alone or as differences from the old words.

Plane k holds byte k of every word. An exponent byte is very predictable and a mantissa byte is
noise, so they compress better and faster apart.
"""

import threading

import numpy as np
import zstandard

from pulsenet._codec.jit import INT, UNSIGNED, Array, i64, inline, kernel, reads, writes
from pulsenet._codec.vectors import word_bits
from pulsenet._errors import BadDataError
from pulsenet._format.limits import SEGMENT_BYTES

_LENGTH_BYTES = 3
# Chance matches among weights cost more than their literals. zstd's search cannot be turned off,
# but with the smallest table and the longest matches it finds little besides true runs.
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.planes = np.empty(SEGMENT_BYTES, np.uint8)
        self.for_numbers = zstandard.ZstdCompressor(compression_params=_FEW_MATCHES)
        self.for_files = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=SEGMENT_BYTES)

    def planes_for(self, words: Array) -> Array:
        return self.planes[: words.nbytes].reshape(words.itemsize, -1)


_scratch = _Scratch()


def encode(old: Array | None, new: Array, *, is_file: bool) -> list[bytes | memoryview]:
    """Return the pieces of a payload's body. They are valid until this thread's next call."""
    planes = _scratch.planes_for(new)
    _split(new if old is None else old, new, old is not None, planes)
    compressor = _scratch.for_files if is_file else _scratch.for_numbers
    pieces: list[bytes | memoryview] = []
    for plane in planes:
        frame = compressor.compress(plane.data)
        # A plane that gains under 1% is not worth the time that it would take to unpack.
        stored = frame if len(frame) < 0.99 * plane.size else plane.data
        pieces += len(stored).to_bytes(_LENGTH_BYTES, "little"), stored
    return pieces


def decode(body: memoryview, words: Array, *, relative: bool) -> None:
    planes = _scratch.planes_for(words)
    for plane in planes:
        end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES], "little")
        if end > len(body):
            raise BadDataError("A payload ends inside a byte plane.")
        stored, body = body[_LENGTH_BYTES:end], body[end:]
        plane.data[:] = stored if len(stored) == plane.size else _decompress(stored, plane.size)
    if body:
        raise BadDataError("A payload goes on after its last byte plane.")
    _join(planes, relative, words)


def _decompress(frame: memoryview, size: int) -> bytes:
    try:
        # The library allocates whatever the frame declares, and holds the frame to it.
        if len(frame) > size or zstandard.frame_content_size(frame) != size:
            raise BadDataError("A byte plane is not of its segment's size.")
        return _scratch.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise BadDataError(f"A byte plane is damaged: {error}.") from error


@inline
def _flip_if_odd(number: int, relative: int) -> int:
    """After the rotation, this numbers differences 0, -1, 1, -2, ... It is its own inverse."""
    return number ^ (-(number & relative) << 1)


@kernel(*[(reads(width), reads(width), INT, writes(1, 2)) for width in UNSIGNED])
def _split(old: Array, new: Array, relative: int, planes: Array) -> None:
    bits = word_bits(new)
    for i in range(new.size):
        word = i64(new[i]) - (i64(old[i]) & -relative)
        # Moving the sign to the bottom leaves a whole exponent in the top byte.
        word = _flip_if_odd(word << 1 | word >> bits - 1 & 1, relative)
        for k in range(bits // 8):
            planes[k, i] = word >> 8 * k


@kernel(*[(reads(1, 2), INT, writes(width)) for width in UNSIGNED])
def _join(planes: Array, relative: int, words: Array) -> None:
    bits = word_bits(words)
    for i in range(words.size):
        word = 0
        for k in range(bits // 8):
            word |= i64(planes[k, i]) << 8 * k
        word = _flip_if_odd(word, relative)
        word = word << bits - 1 | word >> 1 & ~(-1 << bits - 1)
        words[i] = word + (i64(words[i]) & -relative)
