"""How much disk a node may use, and what it gives up first to stay within that."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from pulsenet._format.layout import Segment
from pulsenet._store.retention.anchors import ANCHORS_KEPT, offered

_DEFAULT_MODELS = 4.5  # Two copies, three anchors while one is cut, and patches.
_LEAST_DEFAULT = 64_000_000  # A tiny model's files are mostly overhead.
_BF16_PACKED = 0.7
_PATCHES_WITHOUT_ANCHOR = 48


class Kept(NamedTuple):
    anchors: frozenset[int]
    first_patch: int
    merged: bool = True

    @property
    def is_harmless(self) -> bool:
        """Whether every way to rebuild the version is left."""
        return self.merged


def default_limit(dense_bytes: int) -> int:
    return max(round(_DEFAULT_MODELS * dense_bytes), _LEAST_DEFAULT)


def packed_bytes(segments: Iterable[Segment]) -> int:
    """About the most that segments take in the store. Only BF16 is sure to shrink."""
    return round(sum(s.size * (_BF16_PACKED if s.dtype == "BF16" else 1) for s in segments))


def headroom(dense_bytes: int, patch_bytes: int) -> int:
    """Room for the next patches. With less, a new anchor would be dropped again at once."""
    return round(max(0.03 * dense_bytes, min(8 * patch_bytes, patch_bytes + 0.2 * dense_bytes)))


def choices(version: int, whole: Set[int], in_demand: Set[int], base: Set[int]) -> Iterator[Kept]:
    """What to keep beside the copy of a version: all that is of use, then less and less.

    `base` is the anchor that is wanted for good. Patches that lead on from the version always stay.
    """
    newest = sorted(whole)[-ANCHORS_KEPT:]
    anchors = frozenset(offered(whole, in_demand)) | (base & whole)
    yield Kept(anchors, min(newest, default=version - _PATCHES_WITHOUT_ANCHOR))
    last = frozenset(newest[-1:])
    first_patch = min([*last, version]) + 1
    if last:
        yield Kept(last | anchors & (in_demand | base), first_patch - 1)
        yield Kept(last | anchors & base, first_patch)
        yield Kept(last | anchors & base, first_patch, merged=False)
        yield Kept(last, first_patch, merged=False)
    for count in (_PATCHES_WITHOUT_ANCHOR // 2, _PATCHES_WITHOUT_ANCHOR // 8, 1, 0):
        yield Kept(frozenset(), version + 1 - count, merged=False)
