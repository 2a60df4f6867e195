"""A buffer beside the trainer's tensors, which are cast into it one after another.

A device is then waited for by the window, and not by the tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._torch.flat import bits, stretch
from pulsenet._torch.host_copy import Many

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

    def views(self) -> Many:
        return [self._tensor[start:stop] for start, stop in self.bounds]

    def split(self, values: torch.Tensor) -> Many:
        """A window's values, run by run."""
        return [*values.split_with_sizes([stop - start for start, stop in self.bounds])]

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
        self,
        memory: torch.Tensor,
        beside: torch.Tensor,
        dtype: torch.dtype,
        size: int,
        take: Callable[["Window", Runs], None],
    ) -> None:
        """A window of `size` bytes onto the snapshot's `memory`. `take` gets it when it is full."""
        size, width = min(size, len(memory)), dtype.itemsize
        self._capacity, self._filled, self._take = size // width, 0, take
        spare = _side(size) * _WORD_BYTES // width  # For `sums` to fill its last row.
        self._room = beside.new_empty(self._capacity + spare, dtype=dtype)
        self._weights = bits(memory[: len(memory) // width * width].view(dtype))
        self._bounds: list[tuple[int, int]] = []
        self._stream: Any = None  # The CUDA stream that used it last.

    @property
    def values(self) -> torch.Tensor:
        return bits(self._room[: self._filled])

    def add(self, targets: Many, sources: Many) -> None:
        """Cast the sources in. The targets are contiguous views of the snapshot."""
        pieces, free, bounds = list[torch.Tensor](), self._capacity - self._filled, self._bounds
        for target, source in zip(targets, sources, strict=True):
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
            self._follow_stream()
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

    def _follow_stream(self) -> None:
        """Order this use after the last. A generator may yield each tensor on another stream."""
        last, self._stream = self._stream, _current_stream(self._room)
        if last is not None and last != self._stream:
            self._stream.wait_stream(last)

    def _fill(self, pieces: Many) -> None:
        """Pieces of one dtype share a CUDA kernel."""
        self._follow_stream()
        sizes = [piece.numel() for piece in pieces]
        start, self._filled = self._filled, self._filled + sum(sizes)
        room = self._room[start : self._filled]
        if len(pieces) == 1:
            room.view(pieces[0].shape).copy_(pieces[0])
            return
        for dtype in {piece.dtype for piece in pieces}:
            # What needs no cast goes as bits. The kernel lacks some dtypes, and may alter a NaN.
            is_cast = dtype != room.dtype
            places, targets, sources = (
                (room if is_cast else bits(room)).split_with_sizes(sizes),
                [],
                [],
            )
            for place, piece in zip(places, pieces, strict=True):
                if piece.dtype == dtype:
                    targets.append(place.view(piece.shape) if piece.dim() > 1 else place)
                    sources.append(piece if is_cast else bits(piece))
            torch._foreach_copy_(targets, sources)


def _current_stream(tensor: torch.Tensor) -> Any:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def _side(size: int) -> int:
    """The words in a row of that many bytes. It is odd, as a tensor's own rows seldom are."""
    return math.isqrt(size // _WORD_BYTES) | 1
