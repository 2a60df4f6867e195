"""Whole patches, made and replayed by the code that nodes run, from weights in memory."""

from pathlib import Path

import numpy as np

from pulsenet._format.hashing import digest
from pulsenet._format.layout import Segment, layout_of
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import Patch
from pulsenet._os.blobfile import BlobFile
from pulsenet._os.pool import for_each, scratch, unwatched
from pulsenet._patch.diff import Difference, write_patch
from pulsenet._patch.replay import Replay
from speed.models import Shapes, Words, described, placed, tiled


class Checkpoint:
    """It stands in for a `Source`, and repeats its tile for as long as the shapes need."""

    def __init__(self, tile: Words, shapes: Shapes, dtype: str = "BF16") -> None:
        file = described(placed(shapes, dtype))
        self.layout, self._tile, self._start = layout_of([file]), tile, len(file.prefix)

    def read(self, segment: Segment, buffer: memoryview) -> None:
        words = np.frombuffer(buffer, self._tile.dtype)
        start = (segment.offset - self._start) // words.itemsize
        np.concatenate(list(tiled(self._tile, start, words.size)), out=words)

    def read_hashed(self, segment: Segment, buffer: memoryview) -> bytes:
        self.read(segment, buffer)
        return digest(buffer)

    def check_unchanged(self) -> None:
        pass

    def manifest(self) -> Manifest:
        def hash_one(segment: Segment) -> bytes:
            return self.read_hashed(segment, scratch(segment.size))

        hashes = bytearray()
        for_each(self.layout.segments, hash_one, unwatched, hashes.extend)
        return Manifest(self.layout, bytes(hashes))


def diff(base: Manifest, old: Checkpoint, new: Checkpoint, patch: Path) -> Difference:
    return write_patch(base, old.read, new, patch, unwatched)


def apply(base: Manifest, old: Checkpoint, patch: Path, target: Manifest) -> None:
    """Rebuild and hash every segment, and keep none."""
    file, hashes = BlobFile(patch), bytearray()
    replay = Replay(base, old.read, [Patch(file.read_at, file.blob.size)])

    def make(segment: Segment) -> bytes:
        return replay.make(segment, scratch(segment.size)).hash

    for_each(replay.layout.segments, make, unwatched, hashes.extend)
    if hashes != target.hashes:
        raise SystemExit("A patch does not give the new weights.")
