"""Write one of the node's own files through memory.

The kernel takes a file's `write` calls in turn, whereas any number of threads can write to its
pages at once. A user's files are never mapped.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulsenet._os import bus_errors, files, open_files
from pulsenet._os.libc import MADV_POPULATE_READ, MADV_POPULATE_WRITE, MAP_FAILED, MAP_FIXED, libc

_AROUND_BYTES = 64 << 10  # With each page, the kernel maps its neighbours this far.
_FOLIO_BYTES = 2 << 20  # On a disk it may map a whole folio, which is aligned and no larger.


class Mapping:
    """A whole file, mapped. Only its open windows count towards the resident memory."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self.path, self._watch = path, bus_errors.Watch(start, size)
        # Reading maps many pages at once, but on a disk each would still fault at its first write.
        in_memory = open_files.is_on_tmpfs(path)
        self._advice = MADV_POPULATE_READ if in_memory else MADV_POPULATE_WRITE
        self._unit = _AROUND_BYTES if in_memory else _FOLIO_BYTES
        self._array = (ctypes.c_ubyte * size).from_address(start)
        weakref.finalize(self._array, libc.munmap, start, size).atexit = False

    @property
    def has_faulted(self) -> bool:
        """Whether a page was bad. If so, nothing that was read or written here counts."""
        return bool(self._watch.has_faulted)

    def is_cached(self, offset: int, size: int) -> bool:
        """Whether the range is in memory. If not, writing here would first read it from disk."""
        start, size = self._pages(offset, size)
        found = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        return not libc.mincore(start, size, found) and b"\0" not in found.raw

    @contextmanager
    def window(self, offset: int, size: int) -> Iterator[memoryview]:
        """A range for this thread alone to use, until it opens another or the block ends."""
        with bus_errors.watching(self._watch):
            # This only saves faults, so it may fail.
            libc.madvise(*self._pages(offset, size), self._advice)
            try:
                yield memoryview(self._array).cast("B")[offset : offset + size]
            finally:
                start, end = max(offset - _AROUND_BYTES, 0), offset + size + _AROUND_BYTES
                start -= start % self._unit
                end = min(end + -end % self._unit, self._watch.size)
                # The file keeps what was written, here and in a neighbouring window.
                libc.madvise(*self._pages(start, end - start), mmap.MADV_DONTNEED)

    def lent(self, buffer: memoryview) -> bool:
        return buffer.obj is self._array

    def close(self) -> None:
        """Let go of the file. The addresses stay taken while a traceback has a view of them."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
        libc.mmap(self._watch.start, self._watch.size, mmap.PROT_READ, flags, -1, 0)

    def _pages(self, offset: int, size: int) -> tuple[int, int]:
        ahead = offset % mmap.PAGESIZE
        return self._watch.start + offset - ahead, size + ahead


def map_file(path: Path, size: int) -> Mapping | None:
    """The file's mapping, or None if it is empty or the process is short of addresses."""
    with files.opened(path, os.O_RDWR) as descriptor:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        start = libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    return None if start == MAP_FAILED else Mapping(path, start, size)
