"""Split a plane of mostly zeros into a bitmap of marks and the nonzero bytes.

The high bytes of small differences are such a plane. zstd is slow on it as it stands, and spends
either a match on each run of zeros or a bit on each zero.
"""

import numpy as np

from pulsenet._codec.jit import Array, i64, kernel, reads, u64, writes
from pulsenet._codec.vectors import BLOCK, changed_mask, trailing_zeros
from pulsenet._errors import BadDataError


def count_marked(marks: Array, size: int) -> int:
    """How many bytes the marks call for, in a plane of `size`."""
    if size % BLOCK and int(marks[-1]) >> size % BLOCK:
        raise BadDataError("A byte plane has a mark past its end.")
    return int(np.bitwise_count(marks).sum())


@kernel((reads(1), writes(8), writes(1)))
def gather(plane: Array, marks: Array, others: Array) -> None:
    zeros, n = plane[:0], 0  # What lies past an array's end reads as zeros.
    for block in range(marks.size):
        mask = marks[block] = changed_mask(plane, zeros, block * BLOCK)
        while mask:
            others[u64(n)] = plane[u64(block * BLOCK + trailing_zeros(mask))]
            mask, n = mask & mask - 1, n + 1


@kernel((reads(8), reads(1), writes(1)))
def scatter(marks: Array, others: Array, plane: Array) -> None:
    """Put `others`, as many as `count_marked` says, at the marks in a `plane` of zeros."""
    n = 0
    for block in range(marks.size):
        mask = i64(marks[block])
        while mask:
            plane[u64(block * BLOCK + trailing_zeros(mask))] = others[u64(n)]
            mask, n = mask & mask - 1, n + 1
