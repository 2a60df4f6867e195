"""Sets of piece numbers, as the bits of an integer, so that a whole set costs one operation."""

import random
from collections.abc import Iterable

import numpy as np


def bits_of(numbers: Iterable[int]) -> int:
    listed = list(numbers)
    flags = bytearray(max(listed, default=0) // 8 + 1)
    for number in listed:
        flags[number // 8] |= 1 << number % 8
    return int.from_bytes(flags, "little")


def numbers_in(bits: int) -> list[int]:
    first = max(lowest(bits), 0)
    flags = np.unpackbits(np.frombuffer(as_bytes(bits >> first), np.uint8), bitorder="little")
    numbers: list[int] = (np.flatnonzero(flags) + first).tolist()
    return numbers


def as_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def any_of(bits: int) -> int:
    """A uniformly random member of a set that is not empty."""
    number = 0
    while bits > 1:
        half = bits.bit_length() // 2
        upper = bits >> half
        if random.randrange(bits.bit_count()) < upper.bit_count():
            bits, number = upper, number + half
        else:
            bits &= (1 << half) - 1
    return number
