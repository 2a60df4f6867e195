"""Code dense words as byte planes under zstd, alone or as differences from the old words.

Plane k holds byte k of every word. An exponent byte is very predictable and a mantissa byte is
noise, so they compress better and faster apart.
"""

import threading

import numpy as np

from pulsenet._codec import zstd
from pulsenet._codec.jit import INT, UNSIGNED, Array, i64, kernel, reads, writes
from pulsenet._codec.vectors import eight_bytes, like, rotate_left, word_bits
from pulsenet._errors import BadDataError
from pulsenet._format.limits import SEGMENT_BYTES

_LENGTH_BYTES = 3
_SAMPLES = 128


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.planes = np.empty(SEGMENT_BYTES, np.uint8)
        self.frames = np.empty(SEGMENT_BYTES, np.uint8)


_scratch = _Scratch()


def encode(old: Array | None, new: Array, *, is_file: bool) -> list[bytes | memoryview]:
    """Return the pieces of a payload's body. They are valid until this thread's next call."""
    planes, room = _planes_for(new), _scratch.frames
    _split(new if old is None else old, new, int(old is not None), planes)
    pieces: list[bytes | memoryview] = []
    for plane in planes:
        if is_file:
            compressor = zstd.TEXT
        else:
            compressor = zstd.HUFFMAN if _count_breaks(plane, 1) else zstd.RUNS
        size = compressor.compress(plane, room[: plane.size - 1])
        stored = plane if size is None else room[:size]
        pieces += stored.size.to_bytes(_LENGTH_BYTES, "little"), stored.data
        room = room[size or 0 :]
    return pieces


def least_size(data: memoryview, width: int) -> int:
    """A cheap lower bound on the size of numbers that are coded alone.

    It takes the sample that `encode` would. With no match search, each block of the lowest plane
    in which the sample finds a break costs a bit a byte. Halving that covers the blocks' edges.
    """
    return _count_breaks(np.frombuffer(data, np.uint8), width) // 16


def decode(body: Array, words: Array, *, relative: bool) -> None:
    planes = _planes_for(words)
    for plane in planes:
        end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES].data, "little")
        if end > body.size:
            raise BadDataError("A payload ends inside a byte plane.")
        stored, body = body[_LENGTH_BYTES:end], body[end:]
        if stored.size < plane.size:
            zstd.DECOMPRESSOR.decompress(stored, plane)
        elif stored.size == plane.size:
            plane[:] = stored
        else:
            raise BadDataError("A byte plane is longer than its segment allows.")
    if body.size:
        raise BadDataError("A payload goes on after its last byte plane.")
    _join(planes, int(relative), words)


def _planes_for(words: Array) -> Array:
    return _scratch.planes[: words.nbytes].reshape(words.itemsize, words.size)


@kernel((reads(1), INT))
def _count_breaks(data: Array, width: int) -> int:
    """Estimate how many bytes of the lowest plane differ from the one before.

    Say 0 if they are so few that a match search beats Huffman codes, at a bit a byte or more.
    """
    size = data.size // width
    stride, breaks = size // _SAMPLES | 1, 0
    for i in range(1, size, stride):
        flips = eight_bytes(data, i * width) ^ eight_bytes(data, (i - 1) * width)
        breaks += stride if flips & (0x7F | 1 << 8 * width - 1) else 0
    return breaks if 6 * breaks >= size else 0


@kernel(*[(reads(width), reads(width), INT, writes(1, 2)) for width in UNSIGNED])
def _split(old: Array, new: Array, relative: int, planes: Array) -> None:
    for i in range(new.size):
        word = new[i]
        if relative:
            word = like(new, word - old[i])
        # Moving the sign to the bottom leaves a whole exponent in the top byte.
        word = rotate_left(word, 1)
        if relative and word & 1:  # Number the differences 0, -1, 1, -2, ...
            word = like(new, word ^ -2)
        for k in range(word_bits(new) // 8):
            planes[k, i] = word >> 8 * k


@kernel(*[(reads(1, 2), INT, writes(width)) for width in UNSIGNED])
def _join(planes: Array, relative: int, words: Array) -> None:
    for i in range(words.size):
        word = like(words, 0)
        for k in range(word_bits(words) // 8):
            word = like(words, word | like(words, i64(planes[k, i]) << 8 * k))
        if relative and word & 1:
            word = like(words, word ^ -2)
        word = rotate_left(word, word_bits(words) - 1)
        words[i] = words[i] + word if relative else word
