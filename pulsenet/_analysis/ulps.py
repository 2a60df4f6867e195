"""Count changes by their size in ulps: how many floats lie from the old value to the new."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsenet._format import dtypes

BOUNDS = 1, 2, 4, 16, 256, 4096  # The largest change in each class. A last class has the rest.

Counts = NDArray[np.int64]

_SIGNED_FLOATS = "F8_E4", "F8_E5", "F16", "BF16", "F32", "F64"
_PIECE = 1 << 17  # Weights at a time, so that every pass over them stays in cache.
_FEW = 8  # With under one change in so many weights, it pays to pick them out first.


def no_changes() -> Counts:
    return np.zeros(len(BOUNDS) + 1, np.int64)


def count(old: memoryview, new: memoryview, dtype: str, changed: int) -> Counts:
    """A histogram of the `changed` weights by ulps. Integers have no ulps, and are left out."""
    if not changed or not dtype.startswith(_SIGNED_FLOATS):
        return no_changes()
    word = f"<u{dtypes.BITS[dtype] // 8}"
    before, after = np.frombuffer(old, word), np.frombuffer(new, word)
    if changed * _FEW < after.size:
        indices = np.flatnonzero(before != after)
        before, after = before[indices], after[indices]
    above = no_changes()
    for start in range(0, after.size, _PIECE):
        was, now = _rank(before[start : start + _PIECE]), _rank(after[start : start + _PIECE])
        distances = np.maximum(was, now) - np.minimum(was, now)
        above += [np.count_nonzero(distances > bound) for bound in (0, *BOUNDS)]
    return -np.diff(above, append=0)


def _rank(words: NDArray[Any]) -> NDArray[Any]:
    """Number floats in the order of their values, with -0.0 just below 0.0."""
    top = 8 * words.itemsize - 1
    flips = (words.view(f"<i{words.itemsize}") >> top).view(words.dtype)
    flips |= 1 << top
    flips ^= words
    ranks: NDArray[Any] = flips
    return ranks
