"""A folder that should hold exactly what a manifest says, and the checks of that."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pulsenet._checkpoint.draft import Made
from pulsenet._errors import BadDataError
from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._format.layout import File, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._os import files
from pulsenet._os.pool import OnProgress, for_each, on_file, scratch
from pulsenet._os.stamp import Stamp, stamp_of

Stamps = dict[str, Stamp]

_WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # In case a pipe has taken a file's place.
_READERS_OWN_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: Manifest
    checksums: Sequence[int] = field(default=(), compare=False)  # If this process published it.

    @property
    def files(self) -> dict[str, Path]:
        return {file.name: self.path / file.name for file in self.manifest.layout.files}

    def read(self, segment: Segment, buffer: memoryview) -> None:
        """Read a segment without hashing it, for callers that check what they make of it."""
        self._read(segment.file, segment.offset, buffer)

    def read_checked(self, segment: Segment, buffer: memoryview) -> bytes:
        self.read(segment, buffer)
        if (found := digest(buffer)) != self.manifest.hash_of(segment):
            raise BadDataError(f"{self.path / segment.file} is damaged.")
        return found

    def make(self, segment: Segment, buffer: memoryview) -> Made:
        """As `read_checked`, for a draft that copies this folder."""
        return Made(self.read_checked(segment, buffer), patched=True)

    def text(self, name: str) -> bytes:
        """All of a small file, such as a config, checked. If absent or vast, it counts as empty."""
        layout = self.manifest.layout
        size = next((file.size for file in layout.files if file.name == name), 0)
        data = memoryview(bytearray(size if size <= limits.HEADER_BYTES else 0))
        for segment in layout.segments if data else ():
            if segment.file == name:
                self.read_checked(segment, data[segment.offset :][: segment.size])
        return bytes(data)

    def supply(self, segment_hash: bytes, buffer: memoryview) -> bool:
        """Fill the buffer with the segment of that hash, if it is here and sound."""
        with suppress(BadDataError, PermissionError):
            if segment := self.manifest.find(segment_hash):
                return bool(self.read_checked(segment, buffer))
        return False

    def stamps(self) -> Stamps:
        """Each file's stamp, which shows a write to the folder without reading it."""
        return dict(_stamps_below(self.path))

    def damaged_files(self, on_progress: OnProgress) -> list[str]:
        """The files that are wrong, missing or not in the manifest. Every byte is hashed."""
        layout, stamps = self.manifest.layout, self.stamps()
        damaged = stamps.keys() ^ {file.name for file in layout.files}
        for file in layout.files:
            if file.name in stamps and not self._is_framed(file, stamps[file.name].size):
                damaged.add(file.name)

        def check(segment: Segment) -> None:
            try:
                self.read_checked(segment, scratch(segment.size))
            except (BadDataError, PermissionError):
                damaged.add(segment.file)

        for_each(layout.segments, check, on_progress)
        return sorted(damaged)

    def check_header(self, file: File) -> None:
        found = bytearray(len(file.prefix))
        self._read(file.name, 0, memoryview(found))
        if found != file.prefix:
            raise BadDataError(f"{self.path / file.name} is damaged.")

    def sync(self) -> None:
        """Flush it to disk. A copy that the store can rebuild needs no flush."""
        names = [Path(file.name) for file in self.manifest.layout.files]
        folders = sorted({folder for name in names for folder in name.parents})
        for name in *names, *folders, Path(".."):
            with suppress(FileNotFoundError):  # That is damage, which the next look finds.
                files.sync(self.path / name)

    def _is_framed(self, file: File, size: int) -> bool:
        try:
            self.check_header(file)
        except (BadDataError, PermissionError):
            return False
        return size == file.size

    def _read(self, name: str, offset: int, buffer: memoryview) -> None:
        read = partial(on_file, f"{self.path}/{name}")
        try:
            try:
                read(_WITHOUT_WAITING, files.read_into, offset, buffer)
            except BlockingIOError:  # It is a plain file, whose lease is being probed.
                read(os.O_RDONLY, files.read_into, offset, buffer)
        except OSError as error:
            if error.errno in _READERS_OWN_FAULTS:
                raise
            raise BadDataError(f"{self.path / name} cannot be read.") from error


def _stamps_below(folder: Path, prefix: str = "") -> Iterator[tuple[str, Stamp]]:
    with suppress(OSError):  # What cannot be listed counts as missing.
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if stat.S_ISDIR((status := path.lstat()).st_mode):
                    yield from _stamps_below(path, f"{prefix}{path.name}/")
                else:
                    yield prefix + path.name, stamp_of(status)
