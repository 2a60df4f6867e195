"""Write and read bit streams, lowest bit first, and the codes for single numbers in them.

`at` is a position in bits, and every function returns the next one. A stream is written as 64-bit
words and read as bytes. Reading past its end gives zeros, which no code accepts for long.
"""

import numpy as np

from pulsenet._codec.jit import Array, helper, i64, inline, u64
from pulsenet._codec.vectors import bit_length, eight_bytes, trailing_zeros
from pulsenet._errors import BadDataError

ESCAPE = 6  # A Golomb quotient from here on is an outlier, and costs only its logarithm.


@inline
def put(stream: Array, at: int, value: int, width: int) -> int:
    """Append a value of under 64 bits. The stream's first word must start as zero."""
    word, shift = u64(at >> 6), at & 63
    stream[word] |= u64(value << shift)
    stream[word + u64(1)] = value >> 1 >> 63 - shift
    return at + width


@inline
def peek(stream: Array, at: int) -> int:
    """The next 56 bits."""
    return i64(eight_bytes(stream, at >> 3) >> (at & 7) & (1 << 56) - 1)


@helper
def put_gamma(stream: Array, at: int, number: int) -> int:
    """Append a number under 2**32 in an Elias gamma code, at about twice its length in bits."""
    width = bit_length(number + 1) - 1
    at = put(stream, at, 1 << width, width + 1)
    return put(stream, at, number + 1 - (1 << width), width)


@helper
def get_gamma(stream: Array, at: int) -> tuple[int, int]:
    width = trailing_zeros(peek(stream, at))
    if width > 31:
        raise BadDataError("A sparse payload is cut short, or holds a number that is too large.")
    at += width + 1
    return (1 << width) - 1 + (peek(stream, at) & (1 << width) - 1), at + width


@inline
def put_golomb(stream: Array, at: int, number: int, divisor: int) -> int:
    """Append a Golomb code: the quotient in unary, then the remainder in truncated binary."""
    quotient = i64(np.uint32(number) // np.uint32(divisor))
    remainder = number - quotient * divisor
    width = bit_length(divisor) - 1
    short = (2 << width) - divisor  # This many remainders go without a last bit.
    excess = max(remainder - short, -1)
    is_long = i64(excess >= 0)
    code = min(remainder, short) + (excess >> 1 & -is_long) | (excess & is_long) << width
    if quotient < ESCAPE:
        return put(stream, at, (code << 1 | 1) << quotient, quotient + 1 + width + is_long)
    at = put_gamma(stream, put(stream, at, 0, ESCAPE), quotient - ESCAPE)
    return put(stream, at, code, width + is_long)


@inline
def get_golomb(stream: Array, at: int, divisor: int) -> tuple[int, int]:
    ahead = peek(stream, at)
    quotient = trailing_zeros(ahead)
    if quotient < ESCAPE:
        ahead, at = ahead >> quotient + 1, at + quotient + 1
    else:
        quotient, at = get_gamma(stream, at + ESCAPE)
        quotient, ahead = quotient + ESCAPE, peek(stream, at)
    width = bit_length(divisor) - 1
    short = (2 << width) - divisor
    code = ahead & (1 << width) - 1
    is_long = i64(code >= short)
    remainder = code + (code - short + (ahead >> width & 1) & -is_long)
    return quotient * divisor + remainder, at + width + is_long


@helper
def put_near(stream: Array, at: int, number: int, guess: int, divisor: int) -> int:
    """Append a number as its zigzag-coded distance from a guess: 0, -1, 1, -2, ..."""
    miss = number - guess
    return put_golomb(stream, at, miss << 1 ^ miss >> 63, divisor)


@helper
def get_near(stream: Array, at: int, guess: int, divisor: int, most: int) -> tuple[int, int]:
    code, at = get_golomb(stream, at, divisor)
    number = guess + (code >> 1 ^ -(code & 1))
    if not 0 <= number <= most:
        raise BadDataError("A sparse payload holds a count or a parameter that is out of range.")
    return number, at
