"""A user's checkpoint, read through descriptors so that it may be moved or deleted meanwhile.

A socket may stand in for a file.
"""

import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint.socket_file import PulledFile
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._format.layout import File, Layout, Segment, layout_of, not_safetensors
from pulsenet._format.manifest import Manifest
from pulsenet._format.safetensors import HEADER_LENGTH, SUFFIX
from pulsenet._os import files
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._os.stamp import is_written_since, stamp_of


@contextmanager
def open_all(paths: Mapping[str, Path]) -> Iterator[dict[str, int]]:
    files.allow_many_open_files()
    with ExitStack() as stack:
        yield {name: stack.enter_context(files.opened(path)) for name, path in paths.items()}


def manifest_of(
    layout: Layout, read_hashed: Callable[[Segment, memoryview], bytes], on_progress: OnProgress
) -> Manifest:
    hashes = bytearray()
    for_each(layout.segments, lambda s: read_hashed(s, scratch(s.size)), on_progress, hashes.extend)
    return Manifest(layout, bytes(hashes))


class Header(NamedTuple):
    """A safetensors header that has not been read yet."""

    file: str
    length: int
    data_size: int
    read: Callable[[int, int], bytes]  # Given an offset in the header, and a size.


Screen = Callable[[Sequence[Header]], None]


class Source:
    def __init__(self, descriptors: Mapping[str, int], screen: Screen | None = None) -> None:
        """`screen` may refuse the headers before they are loaded. It is for new input only."""
        self._descriptors = descriptors
        self._pulled = {
            name: PulledFile(name, descriptor)
            for name, descriptor in descriptors.items()
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode)
        }
        self._stamps = {name: stamp_of(os.fstat(each)) for name, each in descriptors.items()}
        others, headers, room = [], [], limits.HEADER_BYTES
        for name, stamp in self._stamps.items():
            size = self._pulled[name].size if name in self._pulled else stamp.size
            if name.endswith(SUFFIX):
                headers.append(self._header(name, size, room))
                room -= headers[-1].length
            else:
                others.append(File(name, size, b""))
        if screen:
            screen(headers)
        shards = (
            File(name, HEADER_LENGTH.size + length + data_size, read(0, length))
            for name, length, data_size, read in headers
        )
        self.layout = layout_of([*others, *shards])

    def read(self, segment: Segment, buffer: memoryview) -> None:
        self._read_into(segment.file, segment.offset, buffer)

    def read_hashed(self, segment: Segment, buffer: memoryview) -> bytes:
        self.read(segment, buffer)
        return digest(buffer)

    def check_unchanged(self) -> None:
        """Raise if a file was written to, and so may mix two steps. Call it after the last read."""
        self._check_stamps()

    def _check_stamps(self) -> None:
        for name, stamp in self._stamps.items():
            if name not in self._pulled and is_written_since(stamp, self._descriptors[name]):
                raise changed(name)

    def _read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        if name in self._pulled:
            return self._pulled[name].read_into(offset, buffer)
        try:
            return files.read_into(self._descriptors[name], offset, buffer)
        except BadDataError as error:
            self._check_stamps()
            raise PulsenetError(f"{name} cannot be read in full. {error}") from error

    def text(self, name: str) -> bytes:
        """All of a small file, such as a config. One that is absent or vast counts as empty."""
        size = self._stamps[name].size if name in self._stamps else 0
        return self._bytes_at(name, 0, size) if 0 < size <= limits.HEADER_BYTES else b""

    def _bytes_at(self, name: str, offset: int, size: int) -> bytes:
        if name in self._pulled:
            return self._pulled[name].read_only(offset, size)
        self._read_into(name, offset, buffer := memoryview(bytearray(size)))
        return bytes(buffer)

    def _header(self, name: str, size: int, room: int) -> Header:
        if size <= HEADER_LENGTH.size:
            raise not_safetensors(name, f"it is truncated to {size} bytes")
        start = self._bytes_at(name, 0, HEADER_LENGTH.size + 1)
        (length,) = HEADER_LENGTH.unpack_from(start)
        if start.startswith(b"version h"):
            raise BadDataError(f"{name} is only a Git LFS pointer. Run `git lfs pull` there.")
        if not length or start[-1] not in b"{ \t\r\n":
            raise not_safetensors(name, "it does not start with a header")
        if length > room:
            raise not_safetensors(
                name, f"its header passes the limit of {limits.HEADER_BYTES:,} bytes for all files"
            )
        if length > size - HEADER_LENGTH.size:
            raise not_safetensors(name, "it is truncated inside its header")

        def read(offset: int, count: int) -> bytes:
            return self._bytes_at(name, HEADER_LENGTH.size + offset, count)

        return Header(name, length, size - HEADER_LENGTH.size - length, read)


def changed(name: str) -> PulsenetError:
    return PulsenetError(
        f"{name} changed while it was read, so nothing was made of it. "
        "Try again once it is written in full."
    )
