"""Group a version's segments into batches, so that many share each call and each wait."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pulsenet._format import limits
from pulsenet._format.layout import Segment
from pulsenet._torch.names import DTYPES

DEVICE_BYTES = 32 << 20  # Checking a batch takes about three times as much there.

Entry = tuple[Segment, int]  # A segment, and the number of a target that it is a part of.


class Run(NamedTuple):
    """Consecutive segments of one target."""

    target: int
    start: int  # The first weight, counted through the target.
    segments: list[Segment]


@dataclass
class Batch:
    """Segments of one size and dtype, for targets of one dtype and device. So it is a matrix."""

    dtype: torch.dtype  # The version's.
    length: int  # Of a segment, in weights.
    size: int = 0
    runs: list[Run] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)

    def add(self, segment: Segment, target: int) -> None:
        last = self.runs[-1] if self.runs else None
        if last and last.target == target and last.segments[-1].part + 1 == segment.part:
            last.segments.append(segment)
        else:
            start = segment.part * limits.SEGMENT_BYTES // self.dtype.itemsize
            self.runs.append(Run(target, start, [segment]))
        self.entries.append((segment, target))
        self.size += segment.size


def batches(entries: Iterable[Entry], targets: Sequence[torch.Tensor], wide: bool) -> list[Batch]:
    """Each has the size of a segment at most, unless it is on a device and they may be `wide`."""
    found: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    for segment, number in entries:
        target, dtype = targets[number], DTYPES[segment.dtype or ""]
        kind, room = (dtype, segment.size, target.dtype, target.device), limits.SEGMENT_BYTES
        if wide and not target.is_cpu:
            room = DEVICE_BYTES * dtype.itemsize // max(target.element_size(), dtype.itemsize)
        if kind not in filling or filling[kind].size + segment.size > room:
            filling[kind] = Batch(dtype, segment.size // dtype.itemsize)
            found.append(filling[kind])
        filling[kind].add(segment, number)
    return found
