"""How much disk a node may use, and what it gives up first to stay within that."""

from collections.abc import Iterator, Set
from typing import NamedTuple

from pulsenet._format.layout import Layout
from pulsenet._rules.anchoring import ANCHORS_KEPT, offered

_DEFAULT_MODELS = 4.5  # Two copies, three anchors while one is cut, and patches.
_LEAST_DEFAULT = 64_000_000  # A tiny model's files are mostly overhead.
BF16_PACKED = 0.7
_PATCHES_WITHOUT_ANCHOR = 48


class Kept(NamedTuple):
    anchors: frozenset[int]
    first_patch: int
    merged: bool = True


def default_limit(dense_bytes: int, record_bytes: int) -> int:
    return max(round(_DEFAULT_MODELS * dense_bytes), _LEAST_DEFAULT) + record_bytes


def anchor_bytes(layout: Layout) -> int:
    """About the most that an anchor takes. Other dtypes may not pack at all."""
    return round(sum(s.size * (BF16_PACKED if s.dtype == "BF16" else 1) for s in layout.segments))


def choices(version: int, whole: Set[int], in_demand: Set[int], base: Set[int]) -> Iterator[Kept]:
    """All that is worth keeping beside the copy of a version, and then ever less of it.

    `base` is the anchor that is wanted for good. While `merged` holds, no way to rebuild the
    version has been given up. Patches that lead on from it are always kept.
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
