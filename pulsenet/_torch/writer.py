"""Give tensors a version's values: apply its deltas, check all, and load what is still wrong.

Nothing here believes a delta, or what the tensors held before. A segment counts as right only if it
has the fingerprint of bytes that were hashed against the signed state, or has just been given them.
"""

import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError
from pulsenet._format import fingerprint
from pulsenet._format.delta import decode_delta
from pulsenet._os import files
from pulsenet._os.pool import for_each, scratch, unwatched
from pulsenet._torch.batches import Batch, batches
from pulsenet._torch.fingerprints import Fingerprinter, Pieces, Prints, Taken, fetched, kind_of
from pulsenet._torch.flat import bits, stretch
from pulsenet._torch.scatter import beside, cast, put, upload

Targets = Sequence[torch.Tensor]
OpenDeltas = tuple[int, bytes]  # A file's descriptor, and its extents as in `DeltaIndex`.


class _Changes(NamedTuple):
    """What one file changes in a batch. The indices are counted from the start of each run."""

    counts: list[int]  # For each run.
    indices: list[NDArray[np.uint32]]
    values: list[NDArray[Any]]


class Writer:
    """The writer of one version. It adds the fingerprints of what it loads to `known`."""

    def __init__(
        self,
        folder: Folder,
        deltas: Sequence[OpenDeltas],
        known: Mapping[str, Prints],
        fingerprinter: Fingerprinter,
        touch: Callable[[], None],
    ) -> None:
        self._folder, self._fingerprinter, self._touch = folder, fingerprinter, touch
        self._deltas = [(descriptor, array("Q", extents)) for descriptor, extents in deltas]
        self._checkable = {kind for kind, prints in known.items() if any(prints)}
        count = folder.manifest.layout.segment_count
        self.known = {kind: known.get(kind) or [None] * count for kind in fingerprint.KINDS}
        self._device = threading.Lock()  # One batch at a time bounds the memory there.

    def write(self, wide: Sequence[Batch], targets: Targets) -> None:
        stale = []
        for batch, found in zip(wide, self._run(self._patch, wide, targets), strict=True):
            known = self.known[kind_of(targets[batch.runs[0].target])]
            for entry, value in zip(batch.entries, found, strict=True):
                if value is None or value != known[entry[0].number]:
                    stale.append(entry)
        narrow = batches(stale, targets, wide=False)
        for batch, found in zip(narrow, self._run(self._load, narrow, targets), strict=True):
            known = self.known[kind_of(targets[batch.runs[0].target])]
            for (segment, _), value in zip(batch.entries, found, strict=True):
                known[segment.number] = value

    def overwrite(self, pieces: Pieces, values: torch.Tensor) -> None:
        """Give the pieces flat values from beside them. One on the host that has them is spared."""
        values = cast(bits(values), values.dtype, pieces[0])
        shares = values.split_with_sizes([piece.numel() for piece in pieces])
        for piece, share in zip(map(bits, pieces), shares, strict=True):
            if not (
                piece.is_cpu and np.array_equal(piece.numpy(), share.view(piece.shape).numpy())
            ):
                self._touch()
                piece.copy_(share.view(piece.shape))

    def _run(
        self, work: Callable[[Batch, Targets], Taken], group: Sequence[Batch], targets: Targets
    ) -> list[Prints]:
        """Work on each batch in the pool, whose streams are not the caller's."""
        devices = {each.device for b in group if (each := targets[b.runs[0].target]).is_cuda}
        taken: list[Taken] = []
        for device in devices:
            torch.cuda.synchronize(device)
        run = torch.inference_mode()(lambda batch: work(batch, targets))
        for_each(group, run, unwatched, taken.append, is_rank=True)
        for device in devices:
            torch.cuda.synchronize(device)
        return fetched(taken)

    def _patch(self, batch: Batch, targets: Targets) -> Taken:
        first = targets[batch.runs[0].target]
        if kind_of(first) not in self._checkable:
            return [None] * len(batch.entries)
        steps = [step for each in self._deltas if (step := _changes(batch, *each))]
        spans = _spans(batch, targets)
        with nullcontext() if first.is_cpu else self._device:
            for step in steps:
                counts, (indices, values) = step.counts, upload(first, step.indices, step.values)
                values = cast(values, batch.dtype, first)
                self._touch()
                shares = indices.split_with_sizes(counts), values.split_with_sizes(counts)
                for run, span, count, at, new in zip(
                    batch.runs, spans, counts, *shares, strict=True
                ):
                    if count and len(span) == 1:
                        put(bits(span[0]), at, new)
                    elif count:
                        put(bits(targets[run.target]), at.long() + run.start, new)
            pieces = [piece for span in spans for piece in span]
            return self._fingerprinter.take(pieces, batch.dtype, batch.length)

    def _load(self, batch: Batch, targets: Targets) -> Taken:
        buffer, filled = scratch(batch.size), 0
        for segment, _ in batch.entries:
            self._folder.read_checked(segment, buffer[filled : filled + segment.size])
            filled += segment.size
        pieces = [piece for span in _spans(batch, targets) for piece in span]
        data = torch.frombuffer(buffer, dtype=torch.uint8)
        with nullcontext() if pieces[0].is_cpu else self._device:
            values = beside(pieces[0], data).view(batch.dtype)
            self.overwrite(pieces, values)
            rows = values.view(-1, batch.length).unbind() if values.is_cpu else [values]
            return self._fingerprinter.take([*rows], batch.dtype, batch.length)


def _spans(batch: Batch, targets: Targets) -> list[Pieces]:
    """The pieces of each run."""
    return [
        [*stretch(targets[target], start, start + len(segments) * batch.length)]
        for target, start, segments in batch.runs
    ]


def _changes(batch: Batch, descriptor: int, extents: "array[int]") -> _Changes | None:
    """None if there are none, or they are plainly damaged. The check shows any other damage."""
    found, length, width = _Changes([], [], []), batch.length, batch.dtype.itemsize
    for run in batch.runs:
        count = 0
        for number, segment in enumerate(run.segments):
            if not (size := extents[2 * segment.number + 1]):
                continue
            try:
                delta, _ = decode_delta(
                    files.read_at(descriptor, extents[2 * segment.number], size)
                )
            except (BadDataError, OSError):
                return None
            indices = delta.indices
            # An index out of bounds would be the end of a GPU's process.
            if (
                not len(indices)
                or delta.new.itemsize != width
                or indices[indices.argmax()] >= length
            ):
                return None
            found.indices.append(indices + number * length if number else indices)
            found.values.append(delta.new)
            count += len(indices)
        found.counts.append(count)
    return found if found.indices else None
