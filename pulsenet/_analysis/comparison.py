"""Measure the patch between two checkpoints, in one pass and without writing it.

Each segment is coded as `write_patch` codes it. Hashes have one length whatever their value, so
they are only worked out where they decide something.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from pulsenet import _codec
from pulsenet._analysis import ulps
from pulsenet._checkpoint.source import Source, manifest_of
from pulsenet._format import dtypes
from pulsenet._format.blob import Blob, chunk_size_for
from pulsenet._format.hashing import HASH_BYTES
from pulsenet._format.layout import Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC, NO_BASE, encode_index
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._patch.diff import counterparts

_INDEX_BITS = 32  # Of each change, where a delta is sent as indices and values.


@dataclass
class Tally:
    changed: int = 0
    total: int = 0
    patch_bytes: int = 0

    def add(self, other: "Tally") -> None:
        self.changed += other.changed
        self.total += other.total
        self.patch_bytes += other.patch_bytes


class Pair(NamedTuple):
    old: str
    new: str
    k: int  # How many steps lie between them.
    changed: int
    total: int
    patch_bytes: int
    index_value_bytes: int
    dense_bytes: int


class Comparison(NamedTuple):
    tensors: dict[str, Tally]  # Their bytes are payloads alone.
    ulps: ulps.Counts
    patch_bytes: int
    index_value_bytes: int


class _Coded(NamedTuple):
    base: int
    size: int
    changed: int
    ulps: ulps.Counts


def compare(old: Source, new: Source, on_progress: OnProgress) -> Comparison:
    counterpart = counterparts(old.layout, new.layout)
    may_be_renamed = not all(map(counterpart, new.layout.segments))
    base = (
        manifest_of(old.layout, old.read_hashed, on_progress) if may_be_renamed else _unhashed(old)
    )

    def code(segment: Segment) -> _Coded:
        after, dtype = scratch(segment.size), segment.dtype
        if origin := counterpart(segment):
            before = scratch(segment.size, slot=1)
            old.read(origin, before)
            new.read(segment, after)
            payload, changed = _codec.encode(before, after, dtype)
            sizes = ulps.count(before, after, dtype or "", changed)
            return _Coded(origin.number, len(payload) if changed else 0, changed, sizes)
        if renamed := base.find(new.read_hashed(segment, after)):
            return _Coded(renamed.number, 0, 0, ulps.no_changes())
        return _Coded(NO_BASE, len(_codec.pack(after, dtype)), segment.weights, ulps.no_changes())

    tensors, by_size = defaultdict[str, Tally](Tally), ulps.no_changes()
    bases, sizes, plain_bits = list[int](), list[int](), 0

    def take(coded: _Coded) -> None:
        nonlocal by_size, plain_bits
        segment = new.layout.segments[len(bases)]
        bases.append(coded.base)
        sizes.append(coded.size)
        if tensor := segment.tensor:
            tensors[tensor.name].add(Tally(coded.changed, segment.weights, coded.size))
            plain_bits += coded.changed * (_INDEX_BITS + dtypes.BITS[tensor.dtype])
            by_size += coded.ulps

    for_each(new.layout.segments, code, on_progress, take)
    size = len(MAGIC) + sum(sizes) + len(encode_index(base, _unhashed(new), bases, sizes))
    patch = Blob(bytes(HASH_BYTES), size, chunk_size_for(size))
    return Comparison(tensors, by_size, patch.stored_size, -(-plain_bits // 8))


def _unhashed(source: Source) -> Manifest:
    return Manifest(source.layout, bytes(HASH_BYTES * source.layout.segment_count))
