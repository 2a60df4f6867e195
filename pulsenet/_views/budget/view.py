"""Budget mode: choose which of a checkpoint's changes to send, ahead of the ordinary diff.

This is error feedback: what is held back still differs from the published state at the next step.
So the residual needs no memory of its own, and cannot drift. See `docs/guide/budget.md`.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.budget import Budget
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import Patch
from pulsenet._format.record import Record
from pulsenet._os.blobfile import BlobFile
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._patch import checksums
from pulsenet._patch.delta import DeltaWriter
from pulsenet._patch.diff import Difference, Target, counterparts, write_patch
from pulsenet._patch.replay import Read
from pulsenet._views.budget import quota, residual
from pulsenet._views.budget.residual import HeldBack, Quota, Residual
from pulsenet._views.cast.rules import is_scale
from pulsenet._wording import listed

_LIKELY_BYTES_PER_CHANGE = 3


class ResidualSummary(NamedTuple):
    weights: int = 0
    largest: float = 0.0
    sweep: int = 0  # A segment's number times `SEGMENT_BYTES`, plus a weight's index in it.

    @classmethod
    def of(cls, record: Record) -> "ResidualSummary":
        return cls(record.residual, record.residual_max, record.sweep)


class Before(NamedTuple):
    """The published state, and what the patch that made it leaves to the next."""

    manifest: Manifest
    read: Read
    check: Read
    version: int
    sweep: int = 0
    changed: int = 0
    patch_bytes: int = 0

    @classmethod
    def of(cls, record: Record, folder: Folder) -> "Before":
        left = record.version, record.sweep, record.changed, record.patch_bytes
        return cls(folder.manifest, folder.read, partial(checksums.check, folder), *left)


class _OverflowError(Exception):
    """The patch has passed its limit, so it is not finished."""


def write_within(
    budget: Budget,
    before: Before,
    source: Target,
    path: Path,
    draft: Draft,
    on_progress: OnProgress,
    deltas: DeltaWriter | None = None,
) -> tuple[Difference, ResidualSummary]:
    """As `write_patch`, within a budget. The size limit holds for the real patch."""
    diff = partial(
        write_patch,
        before.manifest,
        before.read,
        draft=draft,
        check_base=before.check,
        deltas=deltas,
    )
    if not budget.limits(before.version + 1):
        return diff(source, path, on_progress), ResidualSummary()
    selection = _Selection(budget, before, source, on_progress)
    limit, made = budget.max_patch_bytes, dict[int | None, tuple[Difference, ResidualSummary]]()

    def write(
        count: int | None, watch: OnProgress = on_progress
    ) -> tuple[Difference, ResidualSummary]:
        if count not in made:
            made.clear()  # The file holds only one.
            selection.choose(count)
            made[count] = diff(selection, path, watch), selection.residual
        return made[count]

    def stop_past_limit(done: int, total: int) -> None:
        if limit and path.stat().st_size > limit:
            raise _OverflowError
        on_progress(done, total)

    def size_of(count: int) -> int:
        return write(count)[0].patch.stored_size

    most = None
    if budget.top_k:
        most = min(max(int(budget.top_k * source.layout.weights), 1), selection.waiting)
    if not limit:
        return write(most)
    with suppress(_OverflowError):
        if write(most, stop_past_limit)[0].patch.stored_size <= limit:
            return write(most)
    cost = before.patch_bytes / before.changed if before.changed else _LIKELY_BYTES_PER_CHANGE
    most = most or selection.waiting
    if count := quota.most_that_fit(size_of, limit, most, cost):
        return write(count)
    raise _too_small(limit, size_of(min(most, 1)), selection, BlobFile(path))


def glob_hints(budget: Budget, layout: Layout) -> list[str]:
    return [
        f"--keep-exact {glob!r} names no tensor. It must match a whole name, as '*norm*' does."
        for glob in budget.keep_exact or ()
        if not any(_matches(tensor.name, glob) for tensor in layout.tensors)
    ]


class _Selection:
    """The checkpoint as it would be with only some of its changes. Each read makes it afresh."""

    def __init__(
        self, budget: Budget, before: Before, source: Target, on_progress: OnProgress
    ) -> None:
        self.layout = source.layout
        self._budget, self._before, self._source = budget, before, source
        self._on_progress = on_progress
        self._origin = counterparts(before.manifest.layout, self.layout)
        self._dtypes = {tensor.name: tensor.dtype for tensor in self.layout.tensors}
        self._old_dtypes = {tensor.name: tensor.dtype for tensor in before.manifest.layout.tensors}
        first, self._start = divmod(before.sweep, limits.SEGMENT_BYTES)
        self._first = first % len(self.layout.segments) if self.layout.segments else 0
        self._shares: quota.Shares | None = None
        self._scales = np.zeros(len(self.layout.segments))
        self._takes_all = False
        self._held: dict[int, HeldBack] = {}
        self.nonfinite: set[int] = set()

    def why_exact(self, segment: Segment) -> str | None:
        tensor, origin = segment.tensor, self._origin(segment)
        if not tensor:
            return "files other than weights"
        if (was := self._old_dtypes.get(tensor.name, tensor.dtype)) != tensor.dtype:
            return f"tensors that were {was} and are now {tensor.dtype}, as if --dtype differs"
        if not (origin and origin.tensor and origin.tensor.shape == tensor.shape):
            return "new or reshaped tensors"
        if tensor.dtype not in residual.DTYPES or is_scale(tensor.name, self._dtypes):
            return "integer or quantised tensors"
        if any(_matches(tensor.name, glob) for glob in self._budget.keep_exact or ()):
            return "tensors that are named as always exact"
        return None

    @property
    def waiting(self) -> int:
        return int(self._grades.sum(dtype=np.int64))

    def choose(self, count: int | None) -> None:
        """Make later reads include `count` of the waiting changes, or all of them."""
        self._shares = quota.share_out(self._grades, count, self._first) if count else None
        self._takes_all = count is None and not self._budget.threshold
        self._held = {}

    def read_hashed(self, segment: Segment, buffer: memoryview) -> bytes:
        segment_hash = self._source.read_hashed(segment, buffer)
        if self._takes_all or not (changes := self._residual_of(segment, buffer, segment_hash)):
            return segment_hash
        number, allowed = segment.number, None
        if shares := self._shares:
            counts = int(shares.tied[number]), int(shares.swept[number])
            start = self._start if number == self._first else 0
            allowed = Quota(self._scales[number], shares.cut, *counts, start)
        self._held[number] = changes.hold_back(allowed)
        if changes.has_nonfinite:
            self.nonfinite.add(number)
        return digest(buffer)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    @property
    def residual(self) -> ResidualSummary:
        """What was held back. It is valid once every segment is read."""
        if not (weights := sum(held.weights for held in self._held.values())):
            return ResidualSummary()
        largest, sweep = max(held.largest for held in self._held.values()), self._before.sweep
        if self._shares:
            swept = np.flatnonzero(np.roll(self._shares.swept, -self._first))
            last = (self._first + int(swept[-1])) % len(self.layout.segments)
            index = self._held[last].swept_to or limits.SEGMENT_BYTES
            sweep = last * limits.SEGMENT_BYTES + index
        return ResidualSummary(weights, largest, sweep)

    @cached_property
    def _grades(self) -> NDArray[np.uint32]:
        grades = np.zeros((len(self.layout.segments), residual.GRADES), np.uint32)

        def survey(segment: Segment) -> None:
            new = scratch(segment.size)
            if changes := self._residual_of(segment, new, self._source.read_hashed(segment, new)):
                scale = self._scales[segment.number] = changes.scale()
                grades[segment.number] = changes.graded(scale)

        for_each(self.layout.segments, survey, self._on_progress)
        return grades

    def _residual_of(self, segment: Segment, new: memoryview, new_hash: bytes) -> Residual | None:
        origin = self._origin(segment)
        if not origin or self._before.manifest.hash_of(origin) == new_hash:
            return None
        if not segment.dtype or self.why_exact(segment):
            return None
        self._before.read(origin, old := scratch(segment.size, slot=1))
        self._before.check(origin, old)
        return Residual(old, new, segment.dtype, self._budget.threshold or 0)


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)  # A name may hold brackets.


def _too_small(limit: int, least: int, selection: _Selection, file: BlobFile) -> PulsenetError:
    patch = Patch(file.read_at, file.blob.size)
    sizes, names = Counter[str](), defaultdict[str, set[str]](set)
    for segment in selection.layout.segments:
        cause = selection.why_exact(segment)
        if segment.number in selection.nonfinite:
            cause = "NaN or infinite weights"
        if cause and patch.changes(segment.number):
            sizes[cause] += len(patch.payload(segment.number))
            names[cause].add(segment.tensor.name if segment.tensor else segment.file)
    parts = [f"{n:,} for {cause} ({listed(names[cause], 5)})" for cause, n in sizes.most_common()]
    parts.append(f"{least - sizes.total():,} for its metadata")
    return PulsenetError(
        f"The budget of {limit:,} bytes is too small, so nothing is published. The smallest patch "
        f"takes {least:,}: {', '.join(parts)}. Raise --max-patch-bytes, or publish this version "
        "with --exact."
    )
