"""Checks of the payload decoder. Its kernels give no coverage, so these build most of a payload."""

import random

import numpy as np

from library.codec import reference
from library.codec.samples import view
from pulsenet import _codec
from pulsenet._format import dtypes, limits

OLD = random.Random(0).randbytes(limits.SEGMENT_BYTES)
GUARD = b"\xaa" * 256
WIDTHS = {codec: dtypes.BITS[dtype] // 8 for dtype, (codec, *_) in reference.FLOATS.items()}
FULL = reference.PART_CHANGES


def payload(data, size):
    old = OLD[: size % len(OLD) or None]
    room = memoryview(bytearray(GUARD + old + GUARD))
    segment = room[len(GUARD) : -len(GUARD)]
    try:
        _codec.decode(data, segment)
    finally:
        assert room[: len(GUARD)] == room[-len(GUARD) :] == GUARD
    if _codec.stands_alone(data):
        _codec.decode(data, view(other := np.zeros(len(old), np.uint8)))
        assert other.tobytes() == segment.tobytes()
    elif data[0] in WIDTHS and len(data) < 200 and len(old) < 1 << 14:  # The reference is slow.
        words = np.frombuffer(old, f"u{WIDTHS[data[0]]}")
        assert reference.decode(data, words).tobytes() == segment.tobytes()


def planes(codec, count, plane, size):
    payload(bytes([codec % 256]) + reference.stored(plane) * (count % 10), size)


def thin(codec, marks, extra, size):
    """As many bytes as the marks call for, or `extra` more."""
    others = OLD[: int.from_bytes(marks).bit_count() + extra % 3]
    plane = reference.THIN + reference.stored(marks) + reference.stored(others)
    payload(bytes([codec % 256]) + plane * (1 << codec % 4), size)


def sparse(seed):
    """Well-formed codes for counts, gaps and steps that lie on both sides of each limit."""
    draw = random.Random(seed)
    codec = draw.choice(list(WIDTHS))
    parts = b"".join(_part(draw) for _ in range(draw.choice([1, 1, 1, 2, 3])))
    words = draw.choice([draw.randint(1, 300), 3000, 300_000])
    payload(
        bytes([codec, draw.choice([0, 120, draw.randrange(256)])]) + parts, words * WIDTHS[codec]
    )


def _part(draw):
    counts = [0] * 16
    for _ in range(draw.randrange(4)):
        counts[draw.choice([0, 15, draw.randrange(16)])] = draw.randint(1, 20)
    if draw.random() < 0.2:
        counts[draw.choice([0, 15])] += FULL - sum(counts) + draw.choice([-1, 0, 63, 64, 100])
    bits, before, gap_scale, zeros, step_scale = "", 0, 0, 0, 0
    for count in counts:
        bits, before = bits + reference._near(count, before, before // 4 + 1), count
        if count:
            gaps, gap_scale = reference._list(_numbers(draw, count), max(gap_scale - 2, 0))
            guess, zeros = zeros, draw.choice([0, 0, 0, 1, 16, 31, draw.randrange(40)])
            steps, step_scale = reference._list(_numbers(draw, count), step_scale + 1)
            bits += gaps + reference._near(zeros, guess, 1) + draw.choice("01") * count + steps
    return int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")


def _numbers(draw, count):
    numbers = np.zeros(count, np.int64)
    for _ in range(draw.choice([0, 1, 10])):
        outlier = (1 << draw.randrange(33)) - draw.randrange(2)
        numbers[draw.randrange(count)] = outlier if draw.random() < 0.1 else draw.randint(1, 3)
    return numbers


def _encoded(dtype, size, every):
    old = np.frombuffer(OLD[:size], f"u{dtypes.BITS[dtype] // 8}")
    new = old.copy()
    new[::every] += 1
    new[:: 7 * every] -= 9
    return payload, _codec.encode(view(old), view(new), dtype)[0], size


SEEDS = [
    (payload, b"\x00raw", 3),
    (payload, b"\x01", 3),
    *((planes, first + n, 1 << n, b"ab" * 50, 100 << n) for first in (16, 32) for n in range(4)),
    *((thin, 32 + n, b"\x05\x00" * 8, 0, 120 << n) for n in range(4)),
    _encoded("I8", 5000, 20),
    *(_encoded(dtype, 1000, 20) for dtype in [*reference.FLOATS, "I8", "I16", "I32", "I64"]),
    _encoded("BF16", 200, 1),
    _encoded("F8_E8M0", 70_000, 2),  # In two parts.
    (payload, _codec.pack(memoryview(bytes(byte & 3 for byte in OLD[:800])), "BF16"), 800),
    *((sparse, b"any bytes %d" % number) for number in (3, 6, 8)),
]
