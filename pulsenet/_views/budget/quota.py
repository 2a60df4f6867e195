"""Share a budget among segments, and search for the number of changes that fits a patch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_SWEPT_SHARE = 0.1
_AIM, _FULL_ENOUGH = 0.96, 0.9  # Of the bytes allowed.
_GUESSES = 6  # After these, bisection takes over, as it is sure to end.


class Shares(NamedTuple):
    """The quotas of all segments. Every change above grade `cut` is sent as well."""

    cut: int
    tied: Counts  # Of that grade, which does not fit whole.
    swept: Counts  # Of what is left.


def share_out(grades: NDArray[np.uint32], count: int, first: int) -> Shares:
    """Split `count` over the segments, which have a row each, with the most important grade last.

    The sweep takes what the largest leave, in order from segment `first`. So each has its turn.
    """
    swept = math.ceil(count * _SWEPT_SHARE)
    from_top = grades.sum(axis=0, dtype=np.int64)[::-1].cumsum()
    cut = len(from_top) - 1 - int(from_top.searchsorted(count - swept))
    room = count - swept - int(grades[:, cut + 1 :].sum(dtype=np.int64))
    so_far = grades[:, cut].cumsum().tolist()  # Python's integers do not overflow.
    tied = np.diff([0, *(each * room // max(so_far[-1], 1) for each in so_far)])
    left = np.roll(grades[:, : cut + 1].sum(axis=1, dtype=np.int64) - tied, -first)
    return Shares(cut, tied, np.roll(np.diff(np.minimum(left.cumsum(), swept), prepend=0), first))


def most_that_fit(size_of: Callable[[int], int], limit: int, too_many: int, cost: float) -> int:
    """A number of changes whose patch nearly fills `limit` bytes, or 0 if not even one fits.

    Each call of `size_of` is a pass over the model, so this uses the secant method. `cost` is a
    guess at one change's bytes.
    """
    fits, count, last, tries = 0, min(max(int(_AIM * limit / cost), 1), too_many - 1), (0, 0), 0
    while too_many - fits > 1:
        size = size_of(count)
        if _FULL_ENOUGH * limit <= size <= limit:
            return count
        fits, too_many = (count, too_many) if size <= limit else (fits, count)
        slope = (size - last[1]) / (count - last[0])
        last, tries = (count, size), tries + 1
        count = max(round(count + (_AIM * limit - size) / slope), 1) if slope > 0 else 1
        if tries >= _GUESSES or not fits < count < too_many:
            count = (fits + too_many) // 2
    return fits
