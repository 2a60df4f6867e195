"""Code a list of natural numbers whose length the reader knows.

Gaps and magnitudes are both close to geometric, which suits a Golomb code. That takes at least a
bit a number, so a list of mostly zeros first says where its other numbers are. The same rule
codes the rare large step among small ones, and the rare unchanged weight among changed ones.
"""

from pulsenet._codec.bits import (
    get_gamma,
    get_golomb,
    get_near,
    peek,
    put,
    put_gamma,
    put_golomb,
    put_near,
)
from pulsenet._codec.jit import Array, helper, i64, inline
from pulsenet._codec.vectors import bit_length
from pulsenet._errors import BadDataError

_TOP_SCALE = 59
_LARGEST = (1 << 31) - 1


@helper
def put_list(stream: Array, at: int, numbers: Array, guess: int) -> tuple[int, int]:
    """Append `numbers`, overwriting them. Return the position, and the scale to guess next."""
    count = numbers.size
    while count:
        others = 0
        for i in range(count):
            others += numbers[i] != 0
        thin = 3 * others <= count
        at = put(stream, at, i64(thin), 1)
        if not thin:
            scale = _best_scale(numbers, count)
            at = put_near(stream, at, scale, guess, 2)
            divisor = _divisor(scale)
            for i in range(count):
                at = put_golomb(stream, at, i64(numbers[i]), divisor)
            return at, scale
        at = put_gamma(stream, at, others)
        divisor, i = _run_divisor(count, others), 0
        for kept in range(others):
            start = i
            while not numbers[i]:
                i += 1
            at = put_golomb(stream, at, i - start, divisor)
            numbers[kept] = numbers[i] - 1
            i += 1
        count = others
    return at, 0


@helper
def get_list(stream: Array, at: int, numbers: Array, guess: int, indices: Array) -> tuple[int, int]:
    """Fill `numbers`. `indices` is scratch for the positions of those that are still open."""
    count = numbers.size
    for i in range(count):
        numbers[i], indices[i] = 0, i
    while count:
        thin, at = peek(stream, at) & 1, at + 1
        if not thin:
            scale, at = get_near(stream, at, guess, 2, _TOP_SCALE)
            divisor = _divisor(scale)
            for i in range(count):
                number, at = get_golomb(stream, at, divisor)
                if number > _LARGEST:
                    raise BadDataError("A sparse payload holds a number that is too large.")
                numbers[indices[i]] += number
            return at, scale
        others, at = get_gamma(stream, at)
        if 3 * others > count:
            raise BadDataError("A sparse payload has too many exceptions in a list of zeros.")
        divisor, i = _run_divisor(count, others), 0
        for kept in range(others):
            run, at = get_golomb(stream, at, divisor)
            i += run
            if i >= count:
                raise BadDataError("A sparse payload has an exception past the end of its list.")
            indices[kept] = indices[i]
            numbers[indices[kept]] += 1
            i += 1
        count = others
    return at, 0


@inline
def _divisor(scale: int) -> int:
    """The Golomb divisor of a scale: 1, 2, 3, 4, 6, 8, 12, ..."""
    return (3 - (scale & 1)) << (scale + 1 >> 1) >> 1


@inline
def _run_divisor(count: int, others: int) -> int:
    return max(11 * count // (16 * max(others, 1)), 1)


@helper
def _best_scale(numbers: Array, count: int) -> int:
    """The scale whose divisor is nearest to 0.7 of the mean, with outliers clamped."""
    lengths = 0
    for i in range(count):
        lengths += bit_length(i64(numbers[i]))
    ceiling, total = 8 << (lengths + count // 2) // count, 0
    for i in range(count):
        total += min(i64(numbers[i]), ceiling)
    scale = 0
    while scale < _TOP_SCALE and count * (_divisor(scale) + _divisor(scale + 1)) * 8 < (
        11 * total + 6 * count
    ):
        scale += 1
    return scale
