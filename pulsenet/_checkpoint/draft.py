"""A checkpoint folder being written. It counts only once every segment is in and hashed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._os import files
from pulsenet._os.pool import OnProgress, for_each, on_file, scratch


class Made(NamedTuple):
    hash: bytes
    patched: bool  # If not, a reused file may hold these bytes already.


Make = Callable[[Segment, memoryview], Made]  # Fills the buffer, or raises `BadDataError`.


class Draft:
    """A folder being filled. Files already in it are written over, which is faster."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self._hashes = [b""] * len(layout.segments)
        self._reused = {file.name for file in layout.files if (path / file.name).exists()}
        path.mkdir(files.FOLDER_MODE, parents=True, exist_ok=True)
        for file in layout.files:
            (path / file.name).parent.mkdir(parents=True, exist_ok=True)
            with files.opened(path / file.name, os.O_WRONLY | os.O_CREAT) as descriptor:
                os.ftruncate(descriptor, file.size)
                files.write_at(descriptor, 0, file.prefix)

    @property
    def missing(self) -> list[Segment]:
        return [segment for segment in self.layout.segments if not self._hashes[segment.number]]

    def fill(self, make: Make, on_progress: OnProgress, *, only_try: bool = False) -> None:
        """Write each missing segment that can be made. The rest stay missing, for another try.

        If this is the `only_try`, the first that cannot be made ends it.
        """

        def fill_one(segment: Segment) -> None:
            buffer = scratch(segment.size)
            try:
                made = make(segment, buffer)
            except BadDataError:
                if only_try:
                    raise
                return
            self.put(segment, buffer, made)

        for_each(self.missing, fill_one, on_progress)

    def put(self, segment: Segment, buffer: memoryview, made: Made) -> None:
        """Write a segment, from any thread. One that is put again replaces the first."""
        path = f"{self.path}/{segment.file}"
        if made.patched or not self._has(path, segment, made.hash):
            on_file(path, os.O_RDWR, files.write_at, segment.offset, buffer)
        self._hashes[segment.number] = made.hash

    def finish(self, state: bytes) -> Manifest:
        manifest = Manifest(self.layout, b"".join(self._hashes))
        if manifest.state != state:
            raise BadDataError(f"The rebuilt weights do not have the hash {state.hex()[:12]}.")
        return manifest

    def _has(self, path: str, segment: Segment, segment_hash: bytes) -> bool:
        if segment.file not in self._reused:
            return False
        present = scratch(segment.size, slot=1)
        on_file(path, os.O_RDWR, files.read_into, segment.offset, present)
        return digest(present) == segment_hash
