"""A checkpoint folder being written. It counts only once every segment is in and hashed.

A segment is made in its place in the file, through a mapping, if the file is reused and those pages
are in memory. Any other is written, which reserves its room and reads nothing from the disk.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from pulsenet._errors import BadDataError
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.limits import SEGMENT_BYTES
from pulsenet._format.manifest import Manifest
from pulsenet._os import files
from pulsenet._os.mapping import Mapping, map_file
from pulsenet._os.pool import OnProgress, for_each, on_file, scratch

T = TypeVar("T")


class Made(NamedTuple):
    hash: bytes
    patched: bool  # If not, a reused file may hold these bytes already.


Make = Callable[[Segment, memoryview], Made]  # Fills the buffer, or raises `BadDataError`.


class _Batch(threading.local):
    """What a thread is working through, and its window on the file that it has reached."""

    segments: Sequence[Segment]
    windows: ExitStack
    file: str | None
    start: int
    end: int
    window: memoryview | None


class Draft:
    """A folder being filled. Files already in it are written over, which is faster."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self._hashes = [b""] * len(layout.segments)
        self._reused = {file.name for file in layout.files if (path / file.name).exists()}
        self._sizes = {file.name: file.size for file in layout.files}
        self._mappings: dict[str, Mapping] = {}  # During a pass.
        self._batch, self._spoilt = _Batch(), set[str]()
        path.mkdir(files.FOLDER_MODE, parents=True, exist_ok=True)
        for file in layout.files:
            (path / file.name).parent.mkdir(parents=True, exist_ok=True)
            with files.opened(path / file.name, os.O_WRONLY | os.O_CREAT) as descriptor:
                os.ftruncate(descriptor, file.size)
                files.write_at(descriptor, 0, file.prefix)

    @property
    def missing(self) -> list[Segment]:
        return [segment for segment in self.layout.segments if not self._hashes[segment.number]]

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.layout, b"".join(self._hashes))

    def fill(
        self,
        make: Make,
        on_progress: OnProgress,
        *,
        is_patched: Callable[[Segment], bool] = lambda _: False,
        only_try: bool = False,
    ) -> None:
        """Write each missing segment that can be made. The rest stay missing, for another try.

        If this is the `only_try`, the first that cannot be made ends it. Only a segment that
        `is_patched` is made in its place, since the disk may be spared the others.
        """

        def fill_one(segment: Segment) -> None:
            buffer = scratch(segment.size)
            try:
                buffer = (is_patched(segment) and self.place(segment)) or buffer
                made = make(segment, buffer)
            except BadDataError:
                if only_try:
                    raise
                buffer[:] = bytes(len(buffer))  # A bad page only fails a read. Now it faults.
                return
            self.put(segment, buffer, made)

        self.for_each(self.missing, fill_one, on_progress)

    def for_each(
        self,
        segments: Sequence[Segment],
        work: Callable[[Segment], T],
        on_progress: OnProgress,
        take: Callable[[T], object] = lambda _: None,
    ) -> None:
        """As the pool's, for `work` that calls `place` and `put`.

        Raises `BadDataError` if a file is damaged meanwhile, and the draft is then of no use.
        """
        try:
            for name in sorted(self._reused):
                if mapping := map_file(self.path / name, self._sizes[name]):
                    self._mappings[name] = mapping
            for_each(segments, work, on_progress, take, self._working_through)
            self._check(self._sizes)
        finally:
            self._spoilt |= {name for name, each in self._mappings.items() if each.has_faulted}
            while self._mappings:
                self._mappings.popitem()[1].close()

    def place(self, segment: Segment) -> memoryview | None:
        """The segment's own bytes in the file, if it can be made there. It must still be `put`."""
        batch = self._batch
        if batch.file != segment.file or segment.offset + segment.size > batch.end:
            self._open_window(segment)
        start = segment.offset - batch.start
        return batch.window and batch.window[start : start + segment.size]

    def put(self, segment: Segment, buffer: memoryview, made: Made) -> None:
        """Write a segment, from any thread. One that is put again replaces the first."""
        mapping = self._mappings.get(segment.file)
        if not (mapping and mapping.lent(buffer)):
            path = f"{self.path}/{segment.file}"
            if made.patched or not self._has(path, segment, made.hash):
                on_file(path, os.O_RDWR, files.write_at, segment.offset, buffer)
        self._hashes[segment.number] = made.hash

    def write(self, made: Sequence[tuple[Segment, bytes]], data: memoryview) -> None:
        """Write segments with their hashes, from any thread. `data` has them end to end."""
        runs: list[tuple[str, int, int]] = []  # Neighbours in a file take one call.
        for segment, _ in made:
            file, start, end = segment.file, segment.offset, segment.offset + segment.size
            if runs and runs[-1][::2] == (file, start):
                start = runs.pop()[1]
            runs.append((file, start, end))
        for file, start, end in runs:
            self._check([file])
            on_file(f"{self.path}/{file}", os.O_RDWR, files.write_at, start, data[: end - start])
            data = data[end - start :]
        for segment, segment_hash in made:
            self._hashes[segment.number] = segment_hash

    def finish(self, state: bytes) -> Manifest:
        self._check(self._sizes)
        if (manifest := self.manifest).state != state:
            raise BadDataError(f"The rebuilt weights do not have the hash {state.hex()[:12]}.")
        return manifest

    @contextmanager
    def _working_through(self, segments: Sequence[Segment]) -> Iterator[None]:
        self._check({segment.file for segment in segments})  # Before a write hides a cut.
        batch = self._batch
        with ExitStack() as batch.windows:
            batch.segments, batch.file = segments, None
            try:
                yield
            finally:
                batch.window = None

    def _open_window(self, first: Segment) -> None:
        batch, mapping = self._batch, self._mappings.get(first.file)
        batch.windows.close()
        ends = (each.offset + each.size for each in batch.segments if each.file == first.file)
        batch.end = max(end for end in ends if end <= first.offset + SEGMENT_BYTES)
        batch.file, batch.start, batch.window = first.file, first.offset, None
        extent = batch.start, batch.end - batch.start
        if mapping and mapping.is_cached(*extent):
            batch.window = batch.windows.enter_context(mapping.window(*extent))

    def _check(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            has_faulted = name in self._mappings and self._mappings[name].has_faulted
            if has_faulted or (self.path / name).stat().st_size != self._sizes[name]:
                self._spoilt.add(name)
            if name in self._spoilt:
                raise BadDataError(
                    f"{self.path / name} was cut short or could not be written, so it is dropped. "
                    "If that happens again, check the disk and what else writes there."
                )

    def _has(self, path: str, segment: Segment, segment_hash: bytes) -> bool:
        if segment.file not in self._reused:
            return False
        present = scratch(segment.size, slot=1)
        on_file(path, os.O_RDWR, files.read_into, segment.offset, present)
        return digest(present) == segment_hash
