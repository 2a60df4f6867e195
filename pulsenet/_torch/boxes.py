"""A block of a tensor, such as one rank's shard or one expert's matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Box(NamedTuple):
    whole: Shape  # Of the tensor that it lies in.
    corner: Shape
    shape: Shape

    @classmethod
    def around(cls, whole: Sequence[int]) -> "Box":
        return cls(tuple(whole), (0,) * len(whole), tuple(whole))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def chunk(self, axis: int, count: int, which: int) -> "Box":
        """One of the parts that `torch.chunk` cuts. The last ones may be short or empty."""
        corner, shape = list(self.corner), list(self.shape)
        length = -(-shape[axis] // count)
        start = min(which * length, shape[axis])
        corner[axis] += start
        shape[axis] = min(length, shape[axis] - start)
        return Box(self.whole, tuple(corner), tuple(shape))

    def overlap(self, other: "Box") -> "Box":
        corner = tuple(map(max, self.corner, other.corner))
        ends = map(min, self._ends(), other._ends())
        shape = tuple(max(end - start, 0) for start, end in zip(corner, ends, strict=True))
        return Box(self.whole, corner, shape)

    def within(self, outer: "Box") -> "Box":
        corner = tuple(own - its for own, its in zip(self.corner, outer.corner, strict=True))
        return Box(outer.shape, corner, self.shape)

    def permuted(self, order: Shape) -> "Box":
        return Box(*(tuple(each[axis] for axis in order) for each in self))

    def slices(self) -> tuple[slice, ...]:
        """The index that takes the box out of its tensor. It is empty for a whole tensor."""
        return () if self.shape == self.whole else tuple(map(slice, self.corner, self._ends()))

    def run_starts(self) -> tuple[NDArray[np.int64], int]:
        """Where the box's contiguous runs start in the flattened tensor, and their one length."""
        axes = range(len(self.whole))
        cut = max((axis for axis in axes if self.shape[axis] != self.whole[axis]), default=0)
        length, starts = math.prod(self.shape[cut:]), np.zeros(1, np.int64)
        for axis in axes[: cut + 1]:
            indices = self.corner[axis] + np.arange(self.shape[axis] if axis < cut else 1)
            starts = np.add.outer(starts, indices * math.prod(self.whole[axis + 1 :])).ravel()
        return starts, length

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The box's contiguous runs between two indices of the flattened tensor.

        Each is an index in the flattened tensor, the same in the flattened box, and a length.
        """
        starts, length = self.run_starts()
        for run in range(*starts.searchsorted([start - length + 1, stop])):
            begin = int(starts[run])
            low, high = max(begin, start), min(begin + length, stop)
            yield low, run * length + low - begin, high - low

    def _ends(self) -> Iterator[int]:
        return (start + length for start, length in zip(self.corner, self.shape, strict=True))
