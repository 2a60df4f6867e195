"""Measure the patch between two checkpoints, in one pass and without writing it.

Hashes do not affect its size, so they are computed only to find renamed segments.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from pulsenet._analysis import ulps
from pulsenet._checkpoint.source import Source, manifest_of
from pulsenet._format import dtypes
from pulsenet._format.blob import Blob, chunk_size_for
from pulsenet._format.hashing import HASH_BYTES
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC, encode_index
from pulsenet._os.pool import OnProgress
from pulsenet._patch.diff import Change, counterparts, for_each_change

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


def compare(old: Source, new: Source, on_progress: OnProgress) -> Comparison:
    base, tensors = _unhashed(old), defaultdict[str, Tally](Tally)
    by_size, plain_bits = ulps.no_changes(), 0
    if may_be_renamed := not all(map(counterparts(old.layout, new.layout), new.layout.segments)):
        base = manifest_of(old.layout, old.read_hashed, on_progress)

    def take(change: Change, counts: ulps.Counts) -> None:
        nonlocal by_size, plain_bits
        if tensor := change.segment.tensor:
            tally = Tally(change.weights, change.segment.weights, len(change.payload))
            tensors[tensor.name].add(tally)
            plain_bits += change.weights * (_INDEX_BITS + dtypes.BITS[tensor.dtype])
            by_size += counts

    read = new.read_hashed if may_be_renamed else new.read
    bases, sizes = for_each_change(base, old.read, new.layout, read, _ulps, take, on_progress)
    size = len(MAGIC) + sum(sizes) + len(encode_index(base, _unhashed(new), bases, sizes))
    patch = Blob(bytes(HASH_BYTES), size, chunk_size_for(size))
    return Comparison(tensors, by_size, patch.stored_size, -(-plain_bits // 8))


def _ulps(change: Change, old: memoryview | None, new: memoryview) -> ulps.Counts:
    dtype = change.segment.dtype
    return ulps.count(old, new, dtype, change.weights) if old and dtype else ulps.no_changes()


def _unhashed(source: Source) -> Manifest:
    return Manifest(source.layout, bytes(HASH_BYTES * source.layout.segment_count))
