"""Write down the deltas that a pass over the model yields, for the engines of this host."""

import os
import threading
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3
from xxhash import xxh3_64_intdigest

from pulsenet import _codec
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import dtypes, fingerprint, limits
from pulsenet._format.delta import MAGIC, Delta, decode_delta, merged
from pulsenet._format.layout import Layout, Segment, cached_by_layout
from pulsenet._os import files
from pulsenet._os.pool import for_each, unwatched

_FINGERPRINTS: dict[str, Callable[[memoryview], int]] = {
    fingerprint.HOST: xxh3_64_intdigest,
    fingerprint.DEVICE: _codec.multilinear_fingerprint,
}


class NoDeltaError(PulsenetError):
    """No delta leads from the one version to the other."""


class DeltaFile(NamedTuple):
    path: Path
    size: int
    digest: bytes
    base: bytes  # A state.
    target: bytes
    layout: Layout  # The target's.
    extents: "array[int]"  # Two numbers for each segment: its delta's offset, and its size or 0.
    fingerprints: dict[str, bytes]  # Of the target's segments, by kind.


class DeltaWriter:
    """The writer of one file, for any number of threads.

    Deltas only save time. So if they outgrow their room or the disk, it gives up without an error.
    """

    def __init__(
        self, path: Path, base: bytes, layout: Layout, room: int, kinds: Collection[str] = ()
    ) -> None:
        self.path, self.base, self.layout, self.room = path, base, layout, room
        self._fingerprints = {kind: array("Q", [0]) * layout.segment_count for kind in kinds}
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self.size = 0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def start(self) -> None:
        """Begin a pass. What an earlier one wrote is dropped."""
        self.abandon()
        self._hasher, self._extents = blake3(), array("Q", [0, 0]) * self.layout.segment_count
        with suppress(OSError):
            self._file = files.create(self.path)
        self._append(MAGIC)

    def add(self, segment: Segment, delta: Delta) -> None:
        if len(delta.indices):
            encoded, at = delta.encode(), 2 * segment.number
            self._extents[at], self._extents[at + 1] = self._append(encoded), len(encoded)

    def add_hashed(self, segment: Segment, data: memoryview, delta: Delta | None) -> None:
        """Add a segment's delta, and fingerprint the very bytes that went into the state's hash."""
        if self._file and segment.tensor:
            for kind, table in self._fingerprints.items():
                table[segment.number] = _FINGERPRINTS[kind](data)
            if delta:
                self.add(segment, delta)

    def finish(self, target: bytes) -> DeltaFile | None:
        """The file, if all of it was written. Call this only once the target has been verified."""
        if not self._file:
            return None
        try:
            self._file.close()
        except OSError:
            self.abandon()
            return None
        self._file, digest = None, self._hasher.digest()
        tables = {kind: table.tobytes() for kind, table in self._fingerprints.items()}
        return DeltaFile(
            self.path, self.size, digest, self.base, target, self.layout, self._extents, tables
        )

    def abandon(self) -> None:
        """Remove the file, unless it is finished."""
        with self._lock:
            file, self._file, self.size = self._file, None, 0
        if file:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                self.path.unlink()

    def _append(self, data: bytes) -> int:
        with self._lock, suppress(OSError):
            if self._file and self.size + len(data) <= self.room:
                self._file.write(data)
                self._hasher.update(data)
                self.size += len(data)
                return self.size - len(data)
        self.abandon()
        return 0


def trace(segment: Segment, payload: bytes, buffer: memoryview) -> Delta:
    """Decode a payload onto a tensor's segment, and return what that has changed."""
    assert segment.tensor
    width = dtypes.BITS[segment.tensor.dtype] // 8
    start = segment.part * limits.SEGMENT_BYTES // width
    return Delta(segment.tensor.name, start, *_codec.trace(payload, buffer, width))


@cached_by_layout
def admits_deltas(old: Layout, new: Layout) -> bool:
    """Whether both have the same tensors, each of whole bytes and with a name of its own."""
    before, after = ({t.name: (t.dtype, t.shape) for t in each.tensors} for each in (old, new))
    are_unique = len(old.tensors) == len(new.tensors) == len(after)
    return before == after and are_unique and all(dtypes.BITS[t.dtype] >= 8 for t in new.tensors)


def write_merged(chain: Sequence[DeltaFile], writer: DeltaWriter) -> None:
    """Write the net change of consecutive files, all of which have the writer's layout."""

    def merge(segment: Segment) -> None:
        steps = []
        for file, descriptor in opened:
            offset, size = file.extents[2 * segment.number : 2 * segment.number + 2]
            if size and writer.is_open:
                steps.append(decode_delta(files.read_at(descriptor, offset, size))[0])
        if steps:
            writer.add(segment, merged(steps))

    with ExitStack() as stack:
        opened = [(file, stack.enter_context(files.opened(file.path))) for file in chain]
        try:
            for file, descriptor in opened:  # Or damage would come out under a good hash.
                _check(file, descriptor)
            writer.start()
            for_each(writer.layout.segments, merge, unwatched)
        except BadDataError as error:
            raise NoDeltaError("A list of changes is damaged.") from error


def _check(file: DeltaFile, descriptor: int) -> None:
    hasher = blake3()
    while data := os.read(descriptor, limits.SEGMENT_BYTES):
        hasher.update(data)
    if hasher.digest() != file.digest:
        raise BadDataError(f"{file.path} is damaged.")
