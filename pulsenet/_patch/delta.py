"""List the weights that differ between two verified folders."""

from pathlib import Path

import numpy as np
from blake3 import blake3

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import dtypes, limits
from pulsenet._format.delta import MAGIC, Delta
from pulsenet._format.layout import Layout, Segment
from pulsenet._os import files
from pulsenet._os.pool import OnProgress, for_each, scratch

_LARGEST_SHARE = 0.25  # Of the dense size. Past that, a reload is hardly slower.


class NotSparseError(PulsenetError):
    """A delta is not possible here, or would be no faster than a reload."""


def write_changes(old: Folder, new: Folder, path: Path, on_progress: OnProgress) -> bytes:
    """Write the deltas to `path` and return its hash. `BadDataError` means `new` is damaged."""
    before, after = old.manifest.layout, new.manifest.layout
    if before is not after and _tensors(before) != _tensors(after):
        raise NotSparseError("Its tensors or their dtypes are not the same.")
    counterparts = {(s.tensor.name, s.part): s for s in before.segments if s.tensor}

    def compare(segment: Segment) -> bytes:
        if not (tensor := segment.tensor):
            return b""
        origin = counterparts[tensor.name, segment.part]
        if old.manifest.hash_of(origin) == new.manifest.hash_of(segment):
            return b""
        if not (width := dtypes.BITS[tensor.dtype] // 8):
            raise NotSparseError("It has weights of less than a byte.")
        buffers = scratch(segment.size), scratch(segment.size, slot=1)
        try:
            old.read_checked(origin, buffers[0])
        except BadDataError as error:
            raise NotSparseError("The copy of the version before is damaged.") from error
        new.read_checked(segment, buffers[1])
        was, now = (np.frombuffer(buffer, f"<u{width}") for buffer in buffers)
        indices, start = np.flatnonzero(was != now), segment.part * limits.SEGMENT_BYTES // width
        return Delta(tensor.name, start, indices.astype("<u4"), was[indices], now[indices]).encode()

    hasher, room = blake3(), max(_LARGEST_SHARE * after.dense_bytes, limits.SEGMENT_BYTES)
    with files.create(path) as file:

        def append(encoded: bytes) -> None:
            if file.tell() + len(encoded) > room:
                raise NotSparseError("Too many weights have changed.")
            hasher.update(encoded)
            file.write(encoded)

        append(MAGIC)
        for_each(after.segments, compare, on_progress, append)
    return hasher.digest()


def _tensors(layout: Layout) -> list[tuple[str, str, tuple[int, ...]]]:
    return sorted((tensor.name, tensor.dtype, tensor.shape) for tensor in layout.tensors)
