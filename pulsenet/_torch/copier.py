"""Bring the snapshot up to date with the trainer's tensors, and find what has changed.

Each window is compared where its tensors are. A device has the old values in its mirror, or gets
them from the snapshot, and sends back only the changes. Other threads write those to the snapshot
while training goes on, and check it against sums that the device made of the new values alone.

A mirror exists only for a window that the latest step wrote to both and checked, and a step writes
each byte once. The copier uses the caller's stream, to follow the optimizer's step.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._errors import PulsenetError
from pulsenet._os.pool import RANK_WORKERS
from pulsenet._torch import host_copy
from pulsenet._torch.host_copy import Many
from pulsenet._torch.pinning import pin
from pulsenet._torch.window import Runs, Window

log = logging.getLogger("pulsenet")

WINDOW_BYTES = 64 << 20
HOST_WINDOW_BYTES = 4 << 20  # It stays in cache.
_LARGEST_SHARE = 1 / 8  # Of a window's weights. If more have changed, it is moved whole.


class Changes(NamedTuple):
    """Weights of the snapshot that have changed. Indices count in weights of their width."""

    indices: NDArray[np.int64]
    old: NDArray[Any]
    new: NDArray[Any]


class Account(NamedTuple):
    """All that one step did to the snapshot."""

    changes: list[Changes]
    replaced: list[tuple[int, int]]  # Ranges of bytes whose changes are not listed.


class _Found(NamedTuple):
    """What a device sent of one window."""

    runs: Runs
    indices: torch.Tensor
    values: torch.Tensor
    sums: torch.Tensor


class Copier:
    """A step is `begin`, one or more `filling`s, and `settle`."""

    def __init__(self, memory: torch.Tensor, has_mirror: bool) -> None:
        self._memory, self._has_mirror = memory, has_mirror
        self._is_pinned = self._is_filled = self._is_settled = False
        self._windows: dict[Hashable, Window] = {}
        self._earlier: dict[Hashable, torch.Tensor] = {}  # The mirror, by window.
        self._kept: dict[Hashable, torch.Tensor] = {}
        self._writes: list[Future[None]] = []
        self.account: Account | None = None

    def begin(self, keeps_account: bool) -> None:
        wait(self._writes)
        self._is_filled |= self._is_settled
        self._earlier, self._kept = self._kept if self._is_settled else {}, {}
        self._is_settled, self._writes = False, []
        self.account = Account([], []) if keeps_account else None

    @contextmanager
    def filling(self) -> Iterator[None]:
        """The context for `copy`. Once it has ended, the tensors may change."""
        self._pool = ThreadPoolExecutor(RANK_WORKERS, "pulsenet-snapshot")
        try:
            yield
            self._flush()
        finally:
            self._pool.shutdown(wait=False)
            self._earlier, self._windows = {}, {}

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Give a contiguous view of the snapshot new values. The source may then change."""
        if source.is_cpu and not self.account:  # A plain copy is faster than any comparison.
            target.copy_(source)
        else:
            self._window(target, source).add([target], [source])

    def copy_all(self, targets: Many, sources: Many) -> None:
        """As `copy` for each, at less cost for a small one."""
        alike: dict[Hashable, tuple[Many, Many]] = defaultdict(lambda: ([], []))
        for target, source in zip(targets, sources, strict=True):
            group = alike[source.device, target.dtype]
            group[0].append(target)
            group[1].append(source)
        for group in alike.values():
            if not group[1][0].is_cpu:
                self._window(group[0][0], group[1][0]).add(*group)
            elif self.account:
                host_copy.in_shares(self._copy_share, *group)
            else:
                host_copy.copy_all(*group)

    def catch_up(self) -> None:
        """Wait until the snapshot has all that was copied. Raise if it fails its check."""
        self._flush()
        for write in self._writes:
            write.result()

    def settle(self) -> None:
        """End the step, on any thread."""
        self.catch_up()
        self._is_settled = True

    def _flush(self) -> None:
        for window in self._windows.values():
            window.flush()

    def _window(self, target: torch.Tensor, source: torch.Tensor) -> Window:
        if (kind := (source.device, target.dtype)) not in self._windows:
            self._windows[kind] = self._new_window(target, source)
        return self._windows[kind]

    def _new_window(self, target: torch.Tensor, source: torch.Tensor) -> Window:
        if source.is_cpu:
            return Window(
                self._memory, source, target.dtype, HOST_WINDOW_BYTES, self._take_from_host
            )
        if source.is_cuda and not self._is_pinned:
            self._is_pinned = True
            pin(self._memory, source.device, self)
        return Window(self._memory, source, target.dtype, WINDOW_BYTES, self._take_from_device)

    def _copy_share(self, targets: Many, sources: Many) -> None:
        window = self._new_window(targets[0], sources[0])
        window.add(targets, sources)
        window.flush()

    def _take_from_host(self, window: Window, runs: Runs) -> None:
        """Copy all of it, so that the snapshot owes nothing to the comparison."""
        assert self.account
        new = window.values.numpy()
        olds = [runs.weights[start:stop] for start, stop in runs.bounds]
        old = np.concatenate(olds) if olds[1:] else olds[0]
        indices = np.flatnonzero(old != new)  # Several times torch's speed.
        if len(indices) <= _LARGEST_SHARE * len(new):
            self.account.changes.append(Changes(runs.locate(indices), old[indices], new[indices]))
        else:
            self._note_replaced(runs)
        torch._foreach_copy_(runs.views(), runs.split(window.values))

    def _take_from_device(self, window: Window, runs: Runs) -> None:
        """Its last copy waits for the device, and so for the others. Any stream may come next."""
        new = window.values
        try:
            found = self._compare(window, runs)
        except torch.cuda.OutOfMemoryError:
            found = None
            self._give_mirror_up(new.device)
        if found:  # At once, so that its pinned buffers are soon free for another window.
            self._writes.append(self._pool.submit(_write, found, self.account))
            return
        self._note_replaced(runs)
        for number, (run, values) in enumerate(zip(runs.views(), runs.split(new), strict=True), 1):
            run.copy_(values, non_blocking=number < len(runs.bounds))

    def _compare(self, window: Window, runs: Runs) -> _Found | None:
        """Update the mirror, and fetch the changes unless they are too many or cannot be known."""
        new = window.values
        key = new.device, new.dtype, runs.bounds
        if (mirror := self._earlier.pop(key, None)) is None:
            self._earlier.clear()  # The windows have shifted, and there is no room for two sets.
        old = _uploaded(runs, new) if mirror is None and self._is_filled else mirror
        indices = None if old is None else _differences(old, new)
        if self._has_mirror:
            self._kept[key] = new.clone() if mirror is None else mirror.copy_(new)
        if indices is None or len(indices) > _LARGEST_SHARE * len(new):
            return None
        found = [each.to("cpu", non_blocking=True) for each in (indices.int(), new[indices])]
        return _Found(runs, found[0], found[1], window.sums().cpu())

    def _note_replaced(self, runs: Runs) -> None:
        if self.account:
            width = runs.weights.itemsize
            self.account.replaced.extend([(a * width, b * width) for a, b in runs.bounds])

    def _give_mirror_up(self, device: torch.device) -> None:
        if self._has_mirror:
            self._has_mirror, self._kept, self._earlier = False, {}, {}
            log.warning(
                f"{device} has no room for a mirror of the weights, so each publish reads the old "
                "ones from the host. To skip the attempt, leave `mirror` out."
            )


def _uploaded(runs: Runs, like: torch.Tensor) -> torch.Tensor:
    old = torch.empty_like(like)
    for run, place in zip(runs.views(), runs.split(old), strict=True):
        place.copy_(run, non_blocking=True)
    return old


def _differences(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (old != new).nonzero().flatten()


def _write(found: _Found, account: Account | None) -> None:
    runs, new = found.runs, found.values.numpy()
    indices = runs.locate(found.indices.numpy())
    if account:
        account.changes.append(Changes(indices, runs.weights[indices], new.copy()))
    runs.weights[indices] = new
    if not np.array_equal(runs.sums(), found.sums.numpy()):
        raise PulsenetError(
            "The changes that the device found do not add up to its tensors, so nothing is "
            "published. Publish again, and if this comes back, test the device's memory."
        )
