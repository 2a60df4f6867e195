"""The residual of one segment of floats: grade its changes, and hold back those that must wait.

A weight is only ever its old bits or its new ones. Floats are used to choose, and never to add.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

_WORDS = {"BF16": "<u2", "F16": "<u2", "F32": "<u4", "F64": "<u8"}
DTYPES = _WORDS.keys()

# A grade is a change's size over its segment's scale, to an FP32's exponent and two more bits.
GRADES = 128
_GRADE_SHIFT = 21
_LOWEST_GRADE = (127 - 26) * 4  # So they run from 2**-26 of the scale to 2**6 of it.

_PIECE = 1 << 16  # Weights at a time, so that they stay in cache and need little memory.


class Quota(NamedTuple):
    """What a segment sends: all above grade `cut`, `tied` of that grade, and `swept` others."""

    scale: float
    cut: int
    tied: int
    swept: int
    start: int  # The weight from which the sweep goes on.


class HeldBack(NamedTuple):
    weights: int
    largest: float
    swept_to: int | None  # None if the sweep passed the segment's end.


class Residual:
    """One segment's unsent changes. A change to or from NaN or infinity is never held back."""

    def __init__(self, old: memoryview, new: memoryview, dtype: str, threshold: float) -> None:
        self._old, self._new = (np.frombuffer(each, _WORDS[dtype]) for each in (old, new))
        self._dtype = dtype
        self._threshold = threshold or -1  # With none, even 0.0 to -0.0 is due.
        self.has_nonfinite = False  # Known after a pass.

    def scale(self) -> float:
        """The root mean square of the new weights."""
        squares, count = 0.0, 0
        for piece in _pieces(0, len(self._new)):
            values = self._values(self._new[piece])
            if not (is_finite := np.isfinite(values)).all():
                values = values[is_finite]
            with np.errstate(over="ignore"):
                squares += float(np.einsum("i,i", values, values, dtype=np.float64))
            count += len(values)
        return math.sqrt(squares / max(count, 1))

    def graded(self, scale: float) -> NDArray[np.int64]:
        """How many changes above the threshold each grade has. The most important is last."""
        counts = np.zeros(GRADES + 1, np.int64)  # The first is for weights with nothing due.
        for _, _, is_due, sizes in self._changes(0):
            counts += np.bincount((_grades(sizes, scale) + 1) * is_due, minlength=GRADES + 1)
        return counts[1:]

    def hold_back(self, quota: Quota | None) -> HeldBack:
        """Put the old bits back in `new`. Without a quota, only the threshold holds any back."""
        scale, cut, tied, swept, start = quota or Quota(0, 0, 0, 0, 0)
        weights, largest, swept_to = 0, 0.0, None
        for piece, is_changed, is_due, sizes in self._changes(start):
            is_sent = is_due
            if quota:
                grades = _grades(sizes, scale)
                is_sent = is_due & (grades > cut)
                if tied:
                    tied -= len(_send_first(tied, is_due & (grades == cut), is_sent))
                if swept and len(taken := _send_first(swept, is_due & ~is_sent, is_sent)):
                    swept, last = swept - len(taken), piece.start + int(taken[-1])
                    swept_to = last + 1 if last >= start else None
            is_held = is_changed & ~is_sent
            # A product with a mask is several times faster than indexing by one.
            self._new[piece] ^= (self._new[piece] ^ self._old[piece]) * is_held
            weights += int(np.count_nonzero(is_held))
            largest = max(largest, float((sizes * is_held).max()))
        return HeldBack(weights, largest, swept_to)

    def _changes(self, start: int) -> Iterator[tuple[slice, Mask, Mask, NDArray[np.float64]]]:
        """Which weights changed, which are due, and by how much, in a circle from `start`."""
        end = len(self._new)
        for piece in (*_pieces(start, end), *_pieces(0, min(start, end))):
            old, new = self._old[piece], self._new[piece]
            before, after, is_changed = self._values(old), self._values(new), old != new
            with np.errstate(all="ignore"):
                sizes = np.subtract(after, before, dtype=np.float64)
            if not np.abs(sizes, out=sizes).max() < math.inf:
                is_finite = np.isfinite(before) & np.isfinite(after)
                self.has_nonfinite |= bool((is_changed & ~is_finite).any())
                is_changed &= is_finite
                np.nan_to_num(sizes, copy=False)
            yield piece, is_changed, is_changed & (sizes > self._threshold), sizes

    def _values(self, words: NDArray[Any]) -> NDArray[Any]:
        if self._dtype == "BF16":
            words = np.left_shift(words, 16, dtype=np.uint32)
        return words.view(f"<f{words.itemsize}")


def _pieces(start: int, end: int) -> Iterator[slice]:
    return (slice(at, min(at + _PIECE, end)) for at in range(start, end, _PIECE))


def _grades(sizes: NDArray[np.float64], scale: float) -> NDArray[np.int32]:
    with np.errstate(all="ignore"):  # Whatever the bits of 0/0 are, the clip gives them a grade.
        bits = (sizes / scale).astype(np.float32).view(np.int32)
    grades: NDArray[np.int32] = np.clip((bits >> _GRADE_SHIFT) - _LOWEST_GRADE, 0, GRADES - 1)
    return grades


def _send_first(count: int, among: Mask, is_sent: Mask) -> NDArray[np.intp]:
    taken = np.flatnonzero(among)[:count]
    is_sent[taken] = True
    return taken
