"""A buffer beside the trainer's tensors, which are cast into it one after another.

A device is then waited for by the window, and not by the tensor.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._torch.flat import bits, stretch

Pair = tuple[torch.Tensor, torch.Tensor]  # A contiguous view of the snapshot, and what it takes.

_WORD_BYTES = 8
_CACHED_BYTES = 4 << 20


class Runs:
    """The stretches of the snapshot that a window is for, in the window's order."""

    def __init__(self, weights: torch.Tensor, bounds: list[tuple[int, int]]) -> None:
        """`weights` is the whole snapshot, as integers of the window's width."""
        self._tensor, self.weights, self.bounds = weights, weights.numpy(), tuple(bounds)
        starts, stops = np.array(bounds).T
        self._ends = (stops - starts).cumsum()
        self._shifts = stops - self._ends

    def beside(self, values: torch.Tensor) -> list[Pair]:
        """Each run, with its share of a window's values."""
        shares = values.split_with_sizes([stop - start for start, stop in self.bounds])
        return [(self._tensor[a:b], each) for (a, b), each in zip(self.bounds, shares, strict=True)]

    def locate(self, indices: NDArray[Any]) -> NDArray[np.int64]:
        """Rising indices in the window, as indices in the snapshot."""
        counts = np.diff(indices.searchsorted(self._ends.astype(indices.dtype)), prepend=0)
        located: NDArray[np.int64] = indices + self._shifts.repeat(counts)
        return located

    def sums(self) -> NDArray[np.int64]:
        """What `Window.sums` gives, if the snapshot has the window's values."""
        width, count = self.weights.itemsize, int(self._ends[-1])
        side = _side(count * width)
        row = side * _WORD_BYTES // width
        step = max(_CACHED_BYTES // (row * width), 1) * row
        rows, columns = [], np.zeros(side, np.int64)
        for start in range(0, count, step):
            square = self._read(start, min(start + step, count), row).view(np.int64)
            rows.append(square.sum(1))
            columns += square.sum(0)
        return np.concatenate([*rows, columns])

    def _read(self, start: int, stop: int, row: int) -> NDArray[Any]:
        """A part of the window as the snapshot has it, in rows. Zeros fill the last one."""
        first, last = self._ends.searchsorted([start, stop - 1], "right")
        shifts = self._shifts[first : last + 1].tolist()
        pieces = [
            self.weights[max(a, start + shift) : min(b, stop + shift)]
            for (a, b), shift in zip(self.bounds[first : last + 1], shifts, strict=True)
        ]
        if padding := (start - stop) % row:
            pieces.append(np.zeros(padding, self.weights.dtype))
        return (np.concatenate(pieces) if pieces[1:] else pieces[0]).reshape(-1, row)


class Window:
    def __init__(
        self, memory: torch.Tensor, first: Pair, size: int, take: Callable[["Window", Runs], None]
    ) -> None:
        """A window of `size` bytes for pairs like the `first`. `take` gets it when it is full."""
        (target, source), size = first, min(size, len(memory))
        width = target.element_size()
        self._capacity, self._filled, self._take = size // width, 0, take
        spare = _side(size) * _WORD_BYTES // width  # For `sums` to fill its last row.
        self._room = source.new_empty(self._capacity + spare, dtype=target.dtype)
        self._weights = bits(memory[: len(memory) // width * width].view(target.dtype))
        self._bounds: list[tuple[int, int]] = []

    @property
    def values(self) -> torch.Tensor:
        return bits(self._room[: self._filled])

    def add(self, pairs: Iterable[Pair]) -> None:
        """Cast the sources in, after which they may change."""
        pieces, free, bounds = list[torch.Tensor](), self._capacity - self._filled, self._bounds
        for target, source in pairs:
            offset, count, done = int(target.storage_offset()), target.numel(), 0
            while done < count:
                stop = min(count, done + free)
                pieces += stretch(source, done, stop)
                is_next = bounds and bounds[-1][1] == offset + done
                bounds.append((bounds.pop()[0] if is_next else offset + done, offset + stop))
                free, done = free - (stop - done), stop
                if not free:
                    self._fill(pieces)
                    self.flush()
                    pieces, free = [], self._capacity
        self._fill(pieces)

    def flush(self) -> None:
        if self._filled:
            self._take(self, Runs(self._weights, self._bounds))
        self._filled = 0
        self._bounds.clear()

    def sums(self) -> torch.Tensor:
        """The wrapping sums of each row and each column, with the values as a square of words.

        An error escapes these only if others cancel it both in its row and in its column.
        """
        width = self._room.element_size()
        side = _side(self._filled * width)
        padded = bits(self._room[: self._filled + -self._filled % (side * _WORD_BYTES // width)])
        padded[self._filled :].zero_()
        square = padded.view(torch.int64).view(-1, side)
        return torch.cat([square.sum(1), square.sum(0)])

    def _fill(self, pieces: list[torch.Tensor]) -> None:
        sizes = [piece.numel() for piece in pieces]
        start, self._filled = self._filled, self._filled + sum(sizes)
        places = self._room[start : self._filled].split_with_sizes(sizes)
        alike: dict[torch.dtype, list[Pair]] = defaultdict(list)  # These share a CUDA kernel.
        for place, piece in zip(places, pieces, strict=True):
            pair = place.view(piece.shape) if piece.dim() > 1 else place, piece
            if piece.dtype == place.dtype:  # That kernel lacks some dtypes, and may alter a NaN.
                pair = bits(pair[0]), bits(piece)
            alike[piece.dtype].append(pair)
        for pairs in alike.values():
            copy_each(pairs)


def copy_each(pairs: list[Pair]) -> None:
    torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _side(size: int) -> int:
    """The words in a row of that many bytes. It is odd, as a tensor's own rows seldom are."""
    return math.isqrt(size // _WORD_BYTES) | 1
