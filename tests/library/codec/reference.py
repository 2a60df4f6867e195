"""The sparse format and thin planes of `docs/internals/codec.md`, sharing no code with the kernels.

A bit stream is a string of "0" and "1", in the order written. The decoder trusts its input.
"""

import io

import numpy as np
import zstandard

# The codec byte, and the exponent's shift and mask.
FLOATS = {
    "BF16": (0x30, 7, 0xFF),
    "F16": (0x31, 10, 0x1F),
    "F32": (0x32, 23, 0xFF),
    "F8_E4M3": (0x33, 3, 0x0F),
    "F8_E4M3FNUZ": (0x33, 3, 0x0F),
    "F8_E5M2": (0x34, 2, 0x1F),
    "F8_E5M2FNUZ": (0x34, 2, 0x1F),
    "F8_E8M0": (0x35, 0, 0xFF),
}
PART_CHANGES = 32768
ESCAPE = 6
DIVISORS = sorted(base << octave for octave in range(31) for base in (1, 3))[:60]
THIN = b"\xff\xff\xff"


def stored(plane):
    frame = min(plane, zstandard.compress(plane), key=len)
    return len(frame).to_bytes(3, "little") + frame


def thin(plane):
    marks = np.packbits(np.pad(plane, (0, -plane.size % 64)) != 0, bitorder="little")
    return THIN + stored(marks.tobytes()) + stored(plane[plane != 0].tobytes())


def encode(old, new, dtype):
    codec, shift, mask = FLOATS[dtype]
    exponents = old.astype(np.int64) >> shift & mask
    samples = min(64, old.size)
    sample = np.sort(exponents[np.arange(samples) * (old.size // samples - 1 | 1)])
    floor = max(int(sample[-1 - samples // 8]) - 15, 0)
    classes = np.clip(exponents - floor, 0, 15)
    steps = (new - old).view(f"i{old.itemsize}").astype(np.int64)

    payload, start = bytes([codec, floor]), 0
    while (where := np.flatnonzero(steps[start:])).size:
        end = start + (where[:PART_CHANGES][-1] // 64 + 1) * 64
        bits = _part(classes[start:end], steps[start:end])
        payload += np.packbits(np.array(list(bits), np.uint8), bitorder="little").tobytes()
        start = end
    return payload


def _part(classes, steps):
    bits, count, gap_scale, zeros, step_scale = "", 0, 0, 0, 0
    for c in reversed(range(16)):
        members = steps[classes == c]
        ranks = np.flatnonzero(members)
        bits += _near(ranks.size, count, count // 4 + 1)
        count = ranks.size
        if not count:
            continue
        gaps, gap_scale = _list(np.diff(ranks, prepend=-1) - 1, max(gap_scale - 2, 0))
        changes = members[ranks]
        guess, zeros = zeros, int((changes & -changes).min()).bit_length() - 1
        signs = "".join(map(str, (changes < 0).astype(int)))
        magnitudes, step_scale = _list((abs(changes) >> zeros) - 1, step_scale + 1)
        bits += gaps + _near(zeros, guess, 1) + signs + magnitudes
    return bits


def _list(numbers, guess):
    if not numbers.size:
        return "", 0
    others = np.flatnonzero(numbers)
    if 3 * others.size > numbers.size:
        scale = _scale(numbers)
        codes = "".join(_golomb(number, DIVISORS[scale]) for number in numbers.tolist())
        return "0" + _near(scale, guess, 2) + codes, scale
    runs = (np.diff(others, prepend=-1) - 1).tolist()
    codes = "".join(_golomb(run, _run_divisor(numbers.size, others.size)) for run in runs)
    rest, scale = _list(numbers[others] - 1, guess)
    return "1" + _gamma(others.size) + codes + rest, scale


def _scale(numbers):
    count = numbers.size
    typical_length = (int(np.frexp(numbers)[1].sum()) + count // 2) // count
    target = 11 * int(np.minimum(numbers, 8 << typical_length).sum()) + 6 * count
    return sum(8 * count * (DIVISORS[s] + DIVISORS[s + 1]) < target for s in range(59))


def _run_divisor(count, others):
    return max(11 * count // (16 * others), 1)


def _near(number, guess, divisor):
    miss = number - guess
    return _golomb(2 * miss if miss >= 0 else -2 * miss - 1, divisor)


def _golomb(number, divisor):
    quotient, remainder = divmod(number, divisor)
    bits = "0" * quotient + "1" if quotient < ESCAPE else "0" * ESCAPE + _gamma(quotient - ESCAPE)
    width = divisor.bit_length() - 1
    short = 2 ** (width + 1) - divisor
    if remainder < short:
        return bits + _fixed(remainder, width)
    half, odd = divmod(remainder - short, 2)
    return bits + _fixed(short + half, width) + str(odd)


def _gamma(number):
    width = (number + 1).bit_length() - 1
    return "0" * width + "1" + _fixed(number + 1 - 2**width, width)


def _fixed(number, width):
    return f"{number:b}".zfill(width)[::-1][:width]


def decode(payload, old):
    shift, mask = next(layout for codec, *layout in FLOATS.values() if codec == payload[0])
    classes = np.clip((old.astype(np.int64) >> shift & mask) - payload[1], 0, 15)
    new, start, reader = old.copy(), 0, _Reader(payload[2:])
    while reader.tell() < 8 * (len(payload) - 2):
        count = gap_scale = zeros = step_scale = last = 0
        for c in reversed(range(16)):
            count = reader.near(count, count // 4 + 1)
            if not count:
                continue
            gaps, gap_scale = reader.list(count, max(gap_scale - 2, 0))
            zeros = reader.near(zeros, 1)
            signs = np.array([1 - 2 * reader.fixed(1) for _ in range(count)])
            magnitudes, step_scale = reader.list(count, step_scale + 1)
            where = start + np.flatnonzero(classes[start:] == c)[np.cumsum(gaps + 1) - 1]
            new[where] += (signs * (magnitudes + 1 << zeros)).astype(old.dtype)
            last = max(last, where[-1])
        start = (last // 64 + 1) * 64
        reader.read(-reader.tell() % 8)
    return new


class _Reader(io.StringIO):
    def __init__(self, data):
        super().__init__("".join(_fixed(byte, 8) for byte in data))

    def fixed(self, width):
        return int(self.read(width)[::-1] or "0", 2)

    def zeros(self, most):
        return next((count for count in range(most) if self.fixed(1)), most)

    def gamma(self):
        width = self.zeros(32)
        return 2**width - 1 + self.fixed(width)

    def golomb(self, divisor):
        quotient = self.zeros(ESCAPE)
        if quotient == ESCAPE:
            quotient += self.gamma()
        width = divisor.bit_length() - 1
        short = 2 ** (width + 1) - divisor
        remainder = self.fixed(width)
        if remainder >= short:
            remainder = 2 * remainder - short + self.fixed(1)
        return quotient * divisor + remainder

    def near(self, guess, divisor):
        half, odd = divmod(self.golomb(divisor), 2)
        return guess - half - 1 if odd else guess + half

    def list(self, count, guess):
        numbers = np.zeros(count, np.int64)
        if not count:
            return numbers, 0
        if not self.fixed(1):
            scale = self.near(guess, 2)
            return np.array([self.golomb(DIVISORS[scale]) for _ in range(count)]), scale
        others = self.gamma()
        runs = np.array([self.golomb(_run_divisor(count, others)) for _ in range(others)], np.int64)
        rest, scale = self.list(others, guess)
        numbers[np.cumsum(runs + 1) - 1] = rest + 1
        return numbers, scale
