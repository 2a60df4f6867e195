"""Write the patch from one state to a checkpoint, in one pass over each."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from pulsenet import _codec
from pulsenet._checkpoint.draft import Draft, Made
from pulsenet._errors import BadDataError
from pulsenet._format.blob import Blob
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC, NO_BASE, State, encode_index
from pulsenet._os import blobfile
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._patch import nonfinite
from pulsenet._patch.checksums import checksum
from pulsenet._patch.replay import Read


class Base(State, Protocol):
    """A manifest, or as much of one as is known."""

    def hash_of(self, segment: Segment) -> bytes | None: ...

    def find(self, segment_hash: bytes) -> Segment | None: ...


class Target(Protocol):
    """A `Source`, or a selection from one."""

    @property
    def layout(self) -> Layout: ...

    def read_hashed(self, segment: Segment, buffer: memoryview) -> bytes: ...

    def check_unchanged(self) -> None: ...


class Difference(NamedTuple):
    manifest: Manifest
    patch: Blob
    changed: int  # Weights. One that the base lacks counts as changed.
    nonfinite: Counter[str]  # By tensor, the weights that became NaN or infinite.
    checksums: Sequence[int]  # Of the new segments.


class _Change(NamedTuple):
    base: int
    payload: bytes = b""
    weights: int = 0
    nonfinite: int = 0


def write_patch(
    base: Base,
    read_base: Read,
    source: Target,
    path: Path,
    on_progress: OnProgress,
    *,
    draft: Draft | None = None,
    enclosed: Manifest | None = None,
) -> Difference:
    """`read_base` must give the bytes that `base` names, or raise.

    Each change is proved by decoding it again, and each new segment goes into the `draft`, while
    they are in cache.
    """
    counterpart = counterparts(base.layout, source.layout)

    def compare(segment: Segment, new: memoryview, new_hash: bytes, new_sum: int) -> _Change:
        origin, old = counterpart(segment), scratch(segment.size, slot=1)
        if origin and base.hash_of(origin) == new_hash:
            return _Change(origin.number)
        if origin:
            read_base(origin, old)
            payload, changed = _codec.encode(old, new, segment.dtype)
            bad = nonfinite.count_new(segment.dtype, new, old)
            _prove(payload := payload if changed else b"", old, new_sum)
            return _Change(origin.number, payload, changed if segment.tensor else 0, bad)
        if renamed := base.find(new_hash):
            return _Change(renamed.number)
        _prove(payload := _codec.pack(new, segment.dtype), old, new_sum)
        return _Change(NO_BASE, payload, segment.weights, nonfinite.count_new(segment.dtype, new))

    def handle(segment: Segment) -> tuple[bytes, int, _Change]:
        new = scratch(segment.size)
        new_hash, new_sum = source.read_hashed(segment, new), checksum(new)
        change = compare(segment, new, new_hash, new_sum)
        if draft:
            draft.put(segment, new, Made(new_hash, bool(change.payload)))
        return new_hash, new_sum, change

    hashes, checksums, bases, sizes, changed = bytearray(), array("Q"), list[int](), [], 0
    by_tensor = Counter[str]()
    with path.open("wb") as patch:

        def append(handled: tuple[bytes, int, _Change]) -> None:
            nonlocal changed
            new_hash, new_sum, change = handled
            if change.nonfinite and (tensor := source.layout.segments[len(bases)].tensor):
                by_tensor[tensor.name] += change.nonfinite
            hashes.extend(new_hash)
            checksums.append(new_sum)
            bases.append(change.base)
            sizes.append(patch.write(change.payload))
            changed += change.weights

        patch.write(MAGIC)
        for_each(source.layout.segments, handle, on_progress, append)
        source.check_unchanged()
        manifest = Manifest(source.layout, bytes(hashes))
        patch.write(encode_index(base, manifest, bases, sizes, enclosed))
    return Difference(manifest, blobfile.seal(path), changed, by_tensor, checksums)


def _prove(payload: bytes, old: memoryview, new_sum: int) -> None:
    if payload:
        _codec.decode(payload, old)
    if checksum(old) != new_sum:
        raise BadDataError("A patch does not give the bytes that it was made from.")


def counterparts(old: Layout, new: Layout) -> Callable[[Segment], Segment | None]:
    """Pair segments by what they hold, so that a tensor may move to another shard."""
    if old is new:
        return lambda segment: segment

    def content(segment: Segment) -> tuple[object, ...]:
        name = segment.tensor.name if segment.tensor else segment.file
        return name, segment.dtype, segment.part, segment.size

    anywhere = {content(segment): segment for segment in old.segments}
    by_file = {(segment.file, content(segment)): segment for segment in old.segments}
    return lambda s: by_file.get((s.file, content(s))) or anywhere.get(content(s))
