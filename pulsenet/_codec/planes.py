"""Code dense words as byte planes under zstd, alone or as differences from the old words.

Plane k holds byte k of every word. An exponent byte is very predictable and a mantissa byte is
noise, so they compress better and faster apart.
"""

import threading

import numpy as np

from pulsenet._codec import thin, zstd
from pulsenet._codec.jit import INT, UNSIGNED, Array, i64, kernel, reads, writes
from pulsenet._codec.vectors import BLOCK, eight_bytes, like, rotate_left, word_bits
from pulsenet._errors import BadDataError
from pulsenet._format.limits import SEGMENT_BYTES

_LENGTH_BYTES = 3
_THIN = (1 << 8 * _LENGTH_BYTES) - 1  # In place of a length.
_LEAST_THIN = 4096  # A shorter plane does not pay for a second frame.
_SAMPLES = 128


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.planes, self.others = np.empty((2, SEGMENT_BYTES), np.uint8)
        self.marks = np.empty(SEGMENT_BYTES // BLOCK, np.uint64)
        self.body = np.empty(SEGMENT_BYTES + max(UNSIGNED) * _LENGTH_BYTES, np.uint8)


_scratch = _Scratch()


def encode(
    old: Array | None, new: Array, *, is_file: bool, enough: int | None = None
) -> memoryview:
    """Return a payload's body, which is valid until this thread's next call.

    Once it has `enough` bytes, it is returned unfinished.
    """
    planes, end = _planes_for(new), 0
    _split(new if old is None else old, new, int(old is not None), planes)
    for plane in planes:
        if enough is not None and end >= enough:
            break
        may_be_thin = old is not None and not is_file and plane.size >= _LEAST_THIN
        if may_be_thin and 0 < (count := np.count_nonzero(plane)) <= plane.size // 3:
            marks, others = _marks_for(plane), _scratch.others[:count]
            thin.gather(plane, marks, others)
            end = _put(others, _put(marks.view(np.uint8), _put_length(_THIN, end)))
        else:
            end = _put(plane, end, is_file=is_file)
    return _scratch.body[:end].data


def least_size(data: memoryview, width: int) -> int:
    """A cheap lower bound on the size of numbers that are coded alone.

    It takes the sample that `encode` would. With no match search, each block of the lowest plane
    in which the sample finds a break costs a bit a byte. Halving that covers the blocks' edges.
    """
    return _count_breaks(np.frombuffer(data, np.uint8), width) // 16


def decode(body: Array, words: Array, *, relative: bool) -> None:
    planes = _planes_for(words)
    for plane in planes:
        if _length(body) == _THIN:
            marks = _marks_for(plane)
            body = _get(body[_LENGTH_BYTES:], marks.view(np.uint8))
            others = _scratch.others[: thin.count_marked(marks, plane.size)]
            body = _get(body, others)
            plane[:] = 0
            thin.scatter(marks, others, plane)
        else:
            body = _get(body, plane)
    if body.size:
        raise BadDataError("A payload goes on after its last byte plane.")
    _join(planes, int(relative), words)


def _put(data: Array, at: int, *, is_file: bool = False) -> int:
    """Append bytes to the body, compressed if that is shorter, and return its new end."""
    compressor = zstd.TEXT if is_file else zstd.HUFFMAN if _count_breaks(data, 1) else zstd.RUNS
    room = _scratch.body[at + _LENGTH_BYTES :][: data.size]
    if (size := compressor.compress(data, room[:-1])) is None:
        room[:], size = data, data.size
    return _put_length(size, at) + size


def _get(body: Array, data: Array) -> Array:
    """Fill `data`, and return the rest of the body."""
    end = _LENGTH_BYTES + _length(body)
    if end > body.size:
        raise BadDataError("A payload ends inside a byte plane.")
    stored = body[_LENGTH_BYTES:end]
    if stored.size < data.size:
        zstd.DECOMPRESSOR.decompress(stored, data)
    elif stored.size == data.size:
        data[:] = stored
    else:
        raise BadDataError("A byte plane is longer than its segment allows.")
    return body[end:]


def _put_length(length: int, at: int) -> int:
    _scratch.body.data[at : at + _LENGTH_BYTES] = length.to_bytes(_LENGTH_BYTES, "little")
    return at + _LENGTH_BYTES


def _length(body: Array) -> int:
    return int.from_bytes(body[:_LENGTH_BYTES].data, "little")


def _marks_for(plane: Array) -> Array:
    return _scratch.marks[: -(-plane.size // BLOCK)]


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
        if relative and word & 1:  # Zigzag coding: 0, -1, 1, -2, ...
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
