"""A checkpoint that notices any write while it is read, even one through a memory map.

Such a write need not move the file's times. So where one may happen, the file is read twice.
"""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pulsenet._checkpoint.screen import screen
from pulsenet._checkpoint.source import Source, changed
from pulsenet._os import open_files
from pulsenet._os.pool import for_each, scratch, unwatched

_QUIET_SECONDS = 1  # For a writer that is between two tensors to show itself.


class _Range(NamedTuple):
    name: str
    offset: int
    size: int


class SteadySource(Source):
    _unsure: frozenset[str] = frozenset()

    def __init__(self, descriptors: Mapping[str, int]) -> None:
        # The stamps come first, so that no writer slips between.
        super().__init__(descriptors, screen)
        self._checksums: dict[_Range, int] = {}
        weights = {file.name for file in self.layout.files if file.header} - self._pulled.keys()
        self._unsure = frozenset(name for name in weights if _may_change_unseen(descriptors[name]))

    def check_unchanged(self) -> None:
        if any(open_files.has_writer(self._descriptors[name]) for name in self._unsure):
            time.sleep(_QUIET_SECONDS)
        ranges = sorted(self._checksums)
        for_each(ranges, lambda r: self._read_into(r.name, r.offset, scratch(r.size)), unwatched)
        super().check_unchanged()

    def _read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        super()._read_into(name, offset, buffer)
        if name in self._unsure:
            found = xxh3_64_intdigest(buffer)
            if self._checksums.setdefault(_Range(name, offset, len(buffer)), found) != found:
                raise changed(name)


def _may_change_unseen(descriptor: int) -> bool:
    # A file without a name is a snapshot or a conversion, which its maker leaves alone.
    return bool(os.fstat(descriptor).st_nlink) and not open_files.shows_any_write(descriptor)
