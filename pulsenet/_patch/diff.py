"""Write the patch from one state to a checkpoint, in one pass over each."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from pulsenet import _codec
from pulsenet._checkpoint.draft import Draft, Made
from pulsenet._errors import BadDataError
from pulsenet._format.blob import Blob
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC, NO_BASE, State, encode_index
from pulsenet._os import blobfile, files
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._patch import nonfinite
from pulsenet._patch.checksums import checksum
from pulsenet._patch.delta import DeltaWriter, trace
from pulsenet._patch.replay import Read

T = TypeVar("T")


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


class Change(NamedTuple):
    """How one segment of the new state is made."""

    segment: Segment
    hash: bytes
    base: int  # The number of the segment that it starts from, or `NO_BASE`.
    payload: bytes = b""
    weights: int = 0


def for_each_change(
    base: Base,
    read_base: Read,
    layout: Layout,
    read_new: Callable[[Segment, memoryview], bytes | None],
    inspect: Callable[[Change, memoryview | None, memoryview], T],
    take: Callable[[Change, T], object],
    on_progress: OnProgress,
    draft: Draft | None = None,
) -> tuple[list[int], list[int]]:
    """Code each segment of `layout` against `base`. Return the bases and the payloads' sizes.

    `read_new` may return the segment's hash. `inspect` runs in the pool, on the old bytes, if they
    were read, and the new ones. `take` runs here, in order, on its result. The old bytes are read
    into the segment's place in the `draft`, if it has one.
    """
    counterpart, bases, sizes = counterparts(base.layout, layout), list[int](), list[int]()

    def code(segment: Segment) -> tuple[Change, T]:
        origin, old, new = counterpart(segment), None, scratch(segment.size)
        new_hash = read_new(segment, new) or b""
        made = partial(Change, segment, new_hash)
        if origin and base.hash_of(origin) == new_hash:
            change = made(origin.number)
        elif origin:
            old = (draft and draft.place(segment)) or scratch(segment.size, slot=1)
            read_base(origin, old)
            payload, count = _codec.encode(old, new, segment.dtype)
            change = made(origin.number, payload if count else b"", count if segment.tensor else 0)
        elif renamed := base.find(new_hash):
            change = made(renamed.number)
        else:
            change = made(NO_BASE, _codec.pack(new, segment.dtype), segment.weights)
        return change, inspect(change, old, new)

    def append(coded: tuple[Change, T]) -> None:
        bases.append(coded[0].base)
        sizes.append(len(coded[0].payload))
        take(*coded)

    (draft.for_each if draft else for_each)(layout.segments, code, on_progress, append)
    return bases, sizes


def write_patch(
    base: Base,
    read_base: Read,
    source: Target,
    path: Path,
    on_progress: OnProgress,
    *,
    draft: Draft | None = None,
    check_base: Read = lambda *_: None,
    enclosed: Manifest | None = None,
    deltas: DeltaWriter | None = None,
) -> Difference:
    """Write the patch from `base` to `source`, and the new segments to the `draft`.

    Each payload is proved by decoding it, which is also how the draft gets its bytes. `read_base`
    must give what `base` names, unless it or `check_base` raises. With a draft it must be the
    latter, which runs after the coding, because a draft's pages are open to other processes.
    """
    hashes, checksums = bytearray(), array("Q", [0]) * source.layout.segment_count
    changed, by_tensor = 0, Counter[str]()

    def read(segment: Segment, new: memoryview) -> bytes:
        new_hash, checksums[segment.number] = source.read_hashed(segment, new), checksum(new)
        return new_hash

    def inspect(change: Change, old: memoryview | None, new: memoryview) -> int:
        segment, bad, delta = change.segment, 0, None
        if old or change.payload:
            bad = nonfinite.count_new(segment.dtype, new, old)
            if old:
                check_base(base.layout.segments[change.base], old)
            proof = old or scratch(segment.size, slot=1)
            if change.payload and deltas and deltas.is_open and segment.tensor:
                delta = trace(segment, change.payload, proof)
            elif change.payload:
                _codec.decode(change.payload, proof)
            if checksum(proof) != checksums[segment.number]:
                raise BadDataError("A patch does not give the bytes that it was made from.")
        if deltas:
            deltas.add_hashed(segment, new, delta)
        if draft:
            draft.put(segment, old or new, Made(change.hash, bool(change.payload)))
        return bad

    def take(change: Change, bad: int) -> None:
        nonlocal changed
        if bad and (tensor := change.segment.tensor):
            by_tensor[tensor.name] += bad
        hashes.extend(change.hash)
        patch.write(change.payload)
        changed += change.weights

    if deltas:
        deltas.start()
    with files.create(path) as patch:
        patch.write(MAGIC)
        layout = source.layout
        index = for_each_change(base, read_base, layout, read, inspect, take, on_progress, draft)
        source.check_unchanged()
        manifest = Manifest(source.layout, bytes(hashes))
        patch.write(encode_index(base, manifest, *index, enclosed))
    return Difference(manifest, blobfile.seal(path), changed, by_tensor, checksums)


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
