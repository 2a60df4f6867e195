"""Fill the snapshot from tensors on a device. With a mirror, only the changed weights are moved.

Tensors are cast into windows, so that the device is waited for once a window and not once a tensor.
If asked to, it keeps a mirror of each window that it sent, and compares the next with that.

A mirror cannot disagree with the snapshot. It exists only for a window that the latest step wrote
to both in full, and a step writes each byte once. Any other window is moved whole.
"""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pulsenet._torch.flat import bits, is_sparse, stretch

log = logging.getLogger("pulsenet")

WINDOW_WEIGHTS = 1 << 23


class _Window:
    """New values on a device, and the runs of the snapshot's weights that they are for."""

    def __init__(self, room: torch.Tensor) -> None:
        self.room, self.filled = room, 0
        self.runs: list[tuple[int, int]] = []

    def add(self, start: int, piece: torch.Tensor) -> None:
        count = piece.numel()
        self.room[self.filled : self.filled + count].view(piece.shape).copy_(piece)
        self.filled += count
        is_next = self.runs and self.runs[-1][1] == start
        self.runs.append((self.runs.pop()[0] if is_next else start, start + count))


class Mirror:
    """The copier from a device. It uses the caller's stream, to follow the optimizer's step."""

    def __init__(self, memory: torch.Tensor, is_wanted: bool) -> None:
        self._memory, self._is_wanted = memory, is_wanted
        self._windows: dict[Hashable, _Window] = {}
        self._earlier: dict[Hashable, torch.Tensor] = {}
        self._kept: dict[Hashable, torch.Tensor] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """The context for one filling of the snapshot, needed even if that never calls `copy`."""
        self._earlier, self._kept = self._kept, {}
        try:
            yield
            for window in self._windows.values():
                self._send(window)
        finally:
            self._earlier, self._windows = {}, {}

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Fill `target`, a contiguous view of the snapshot, by the end of the step."""
        if source.is_cpu:
            target.copy_(source)
            return
        if (kind := (source.device, target.dtype)) not in self._windows:
            size = min(WINDOW_WEIGHTS, len(self._memory) // target.element_size())
            self._windows[kind] = _Window(source.new_empty(size, dtype=target.dtype))
        window, offset, done = self._windows[kind], int(target.storage_offset()), 0
        while done < target.numel():
            if window.filled == len(window.room):
                self._send(window)
            stop = min(target.numel(), done + len(window.room) - window.filled)
            for piece in stretch(source, done, stop):
                window.add(offset + done, piece)
                done += piece.numel()

    def _send(self, window: _Window) -> None:
        """Move a window to the host. It waits for the device, so the next may use any stream."""
        new, runs = bits(window.room[: window.filled]), window.runs
        window.filled, window.runs = 0, []
        key, width = (new.device, new.dtype, *runs), new.element_size()
        weights = self._memory[: len(self._memory) // width * width].view(new.dtype)
        if (mirror := self._earlier.pop(key, None)) is None:
            self._earlier.clear()  # The windows have shifted, and there is no room for two sets.
            mirror, indices = self._clone(new), None
        else:
            indices = (mirror != new).nonzero().flatten()
            if len(indices):
                mirror.copy_(new)
        if indices is not None and is_sparse(len(indices), new):
            _write_changes(weights, runs, indices, new[indices])
        else:
            _write_all(weights, runs, new)
        if mirror is not None:
            self._kept[key] = mirror

    def _clone(self, values: torch.Tensor) -> torch.Tensor | None:
        try:
            return values.clone() if self._is_wanted else None
        except torch.cuda.OutOfMemoryError:
            self._is_wanted, self._kept = False, {}
            log.warning(
                f"{values.device} has no room for a mirror of the weights, so each publish moves "
                "them all. To skip the attempt, leave `mirror` out."
            )
            return None


def _write_changes(
    weights: torch.Tensor, runs: list[tuple[int, int]], indices: torch.Tensor, values: torch.Tensor
) -> None:
    starts, stops = np.array(runs).T
    ends, within = (stops - starts).cumsum(), indices.int().cpu().numpy()
    shifts = (stops - ends)[ends.searchsorted(within, "right")]
    weights.numpy()[within + shifts] = values.cpu().numpy()


def _write_all(weights: torch.Tensor, runs: list[tuple[int, int]], values: torch.Tensor) -> None:
    values = values.cpu() if len(runs) > 1 else values  # One crossing, either way.
    pieces = values.split_with_sizes([stop - start for start, stop in runs])
    for (start, stop), piece in zip(runs, pieces, strict=True):
        weights[start:stop].copy_(piece)
