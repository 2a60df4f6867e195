"""Write the patch from one state to a checkpoint, in one pass over each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pulsenet import _codec
from pulsenet._checkpoint.parallel import OnProgress, for_each, scratch
from pulsenet._checkpoint.replay import Read
from pulsenet._checkpoint.source import Source
from pulsenet._disk import blobfile
from pulsenet._format import dtypes
from pulsenet._format.blob import Blob
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC, NO_BASE, encode_index


class Difference(NamedTuple):
    manifest: Manifest
    patch: Blob
    changed: int  # Weights. One that the base lacks counts as changed.


class _Change(NamedTuple):
    hash: bytes
    base: int
    payload: bytes
    weights: int


def write_patch(
    base: Manifest, read_base: Read, source: Source, path: Path, on_progress: OnProgress
) -> Difference:
    """`read_base` must give the bytes that `base` names, or raise."""
    counterpart = _counterparts(base.layout, source.layout)

    def compare(segment: Segment) -> _Change:
        new = scratch(segment.size)
        new_hash, origin = source.read_hashed(segment, new), counterpart(segment)
        if origin and base.hash_of(origin) == new_hash:
            return _Change(new_hash, origin.number, b"", 0)
        if origin:
            old = scratch(segment.size, slot=1)
            read_base(origin, old)
            payload, changed = _codec.encode(old, new, segment.dtype)
            return _Change(new_hash, origin.number, payload, changed if segment.tensor else 0)
        if renamed := base.find(new_hash):
            return _Change(new_hash, renamed.number, b"", 0)
        weights = segment.size * 8 // dtypes.BITS[segment.dtype] if segment.dtype else 0
        return _Change(new_hash, NO_BASE, _codec.pack(new, segment.dtype), weights)

    hashes, bases, sizes, changed = bytearray(), [], [], 0
    with path.open("wb") as patch:

        def append(change: _Change) -> None:
            nonlocal changed
            hashes.extend(change.hash)
            bases.append(change.base)
            sizes.append(patch.write(change.payload))
            changed += change.weights

        patch.write(MAGIC)
        for_each(source.layout.segments, compare, on_progress, append)
        source.check_unchanged()
        manifest = Manifest(source.layout, bytes(hashes))
        patch.write(encode_index(base, manifest, bases, sizes))
    return Difference(manifest, blobfile.seal(path), changed)


def _counterparts(old: Layout, new: Layout) -> Callable[[Segment], Segment | None]:
    """Pair segments by what they hold, so that a tensor may move to another shard."""
    if old is new:
        return lambda segment: segment

    def content(segment: Segment) -> tuple[object, ...]:
        name = segment.tensor.name if segment.tensor else segment.file
        return name, segment.dtype, segment.part, segment.size

    anywhere = {content(segment): segment for segment in old.segments}
    by_file = {(segment.file, content(segment)): segment for segment in old.segments}
    return lambda s: by_file.get((s.file, content(s))) or anywhere.get(content(s))
