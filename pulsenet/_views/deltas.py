"""Make a sharded trainer's segments from the published ones and its deltas, to spare pulling them.

The deltas are not believed. A segment counts only if it has the checksum that the ranks made of
their tensors, and any other is pulled whole.
"""

import os
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError
from pulsenet._format import limits
from pulsenet._format.changeset import checksum, decode_changeset
from pulsenet._format.delta import Delta, decode_deltas
from pulsenet._format.dtypes import BITS
from pulsenet._format.layout import Layout, Segment
from pulsenet._os import files
from pulsenet._patch.diff import counterparts


class Offered(NamedTuple):
    descriptor: int  # Of the changeset.
    published: Folder


class Deltas:
    def __init__(self, offered: Offered, file: str, saved: Layout, layout: Layout) -> None:
        """The deltas are for `file`. It is in `saved` as given, and in `layout` as published."""
        self._folder, self.mismatches = offered.published, set[str]()
        self._before = counterparts(self._folder.manifest.layout, layout)
        self._given, self._file = counterparts(saved, layout), file
        numbers = [segment.number for segment in saved.segments if segment.file == file]
        self._first = min(numbers, default=0)
        self._set, listed = decode_changeset(_read(offered.descriptor, saved))
        if len(self._set.checksums) != len(numbers):
            raise _malformed()
        self._is_on_base = self._set.base == self._folder.manifest.state
        self._deltas: dict[tuple[str, int], list[Delta]] = defaultdict(list)
        try:
            for delta in decode_deltas(listed) if self._is_on_base else ():
                self._deltas[delta.tensor, delta.start * delta.new.itemsize].append(delta)
        except BadDataError as error:
            raise _malformed() from error

    def make(self, segment: Segment, buffer: memoryview) -> bool:
        """Fill the buffer with the trainer's segment, and say whether that could be done."""
        before, given, tensor = self._before(segment), self._given(segment), segment.tensor
        if not (self._is_on_base and tensor and before and given and given.file == self._file):
            return False
        number, width = given.number - self._first, BITS[tensor.dtype] // 8
        if self._set.replaced[number] or not width or segment.size % self._set.word:
            return False
        weights = np.frombuffer(buffer, f"<u{width}")
        try:
            self._folder.read(before, buffer)
            for delta in self._deltas.get((tensor.name, segment.part * limits.SEGMENT_BYTES), ()):
                weights[delta.indices] = delta.new
        except BadDataError:  # The diff finds that damage too, and has it repaired.
            return False
        except IndexError:
            pass
        if checksum(buffer, self._set.word) == int(self._set.checksums[number]):
            return True
        self.mismatches.add(tensor.name)
        return False


def _read(descriptor: int, saved: Layout) -> memoryview:
    # Even a model of tiny tensors, whose deltas are mostly names, stays far below this.
    if (size := os.fstat(descriptor).st_size) > saved.dense_bytes + 64 * limits.HEADER_BYTES:
        raise _malformed()
    files.read_into(descriptor, 0, data := np.empty(size, np.uint8).data)
    return data


def _malformed() -> BadDataError:
    return BadDataError(
        "The trainer's list of changes does not fit its tensors, so nothing is published. "
        "Run the same release of pulsenet in the trainer and its node."
    )
