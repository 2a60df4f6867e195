"""How much disk a node may use, and what it gives up first to stay within that."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from pulsenet._format.layout import Layout, Segment
from pulsenet._store.retention.anchors import ANCHORS_KEPT
from pulsenet._store.retention.claims import VERSIONS_TO_NOTICE, Claim

_DEFAULT_MODELS = 4.5  # Two copies, three anchors while one is cut, and patches.
_LEAST_DEFAULT = 64_000_000  # A tiny model's files are mostly overhead.
_BF16_PACKED = 0.7
_ENTRY_BYTES = 128  # A segment's name in its folder.
_PATCHES_WITHOUT_ANCHOR = 48


class Extent(NamedTuple):
    """A model's size. Each segment of an anchor is a file, which takes whole blocks."""

    dense: int
    segments: int = 0

    @classmethod
    def of(cls, layout: Layout) -> "Extent":
        return cls(layout.dense_bytes, layout.segment_count)


class Kept(NamedTuple):
    anchors: frozenset[int]
    first_patch: int
    merged: bool = True
    claims: Sequence[Claim] = ()

    @property
    def is_harmless(self) -> bool:
        """Whether every way to rebuild the version is left."""
        return self.merged

    def has_anchor(self, version: int) -> bool:
        return version in self.anchors or any(version == each.anchor for each in self.claims)

    def has_patch(self, version: int) -> bool:
        return version >= self.first_patch or any(version in each.patches for each in self.claims)


def default_limit(models: Iterable[Extent], block: int) -> int:
    """The limit for the largest model that a node has, so that a small one does not push it out."""
    largest = max(model.dense + block * model.segments for model in models)
    return max(round(_DEFAULT_MODELS * largest), _LEAST_DEFAULT)


def packed_bytes(segments: Iterable[Segment], block: int = 1) -> int:
    """About the most that segments take on a disk with such blocks. Only BF16 is sure to shrink."""
    sizes = (s.size * (_BF16_PACKED if s.dtype == "BF16" else 1) + _ENTRY_BYTES for s in segments)
    return round(sum(-(-size // block) * block + _ENTRY_BYTES for size in sizes))


def headroom(dense_bytes: int, patch_bytes: int) -> int:
    """Room for more patches than the newest. With less, a new anchor would be dropped at once."""
    return round(max(0.03 * dense_bytes, min(7 * patch_bytes, 0.2 * dense_bytes)))


def choices(
    version: int, whole: Set[int], base: Set[int], claims: Sequence[Claim], is_cutting: bool = False
) -> Iterator[Kept]:
    """What to keep beside the copy of a version: all that is of use, then less and less.

    `base` is the anchor that is wanted for good. Patches that lead on from the version always stay.
    A new anchor is not worth a claim, or the newest patch, which neighbours are about to ask for.
    """
    newest, base = sorted(whole)[-ANCHORS_KEPT:], frozenset(base & whole)
    first_patch = min(newest, default=version - _PATCHES_WITHOUT_ANCHOR)
    yield Kept(base.union(newest), first_patch, claims=claims)
    few = version + 1 - _PATCHES_WITHOUT_ANCHOR // 2
    if last := frozenset(newest[-1:]):
        first_patch = min([*last, version]) + 1
        yield Kept(last | base, first_patch - 1, claims=claims)
        first_patch = min(first_patch, version) if is_cutting else first_patch
        yield Kept(last | base, first_patch, claims=claims)
        yield Kept(last | base, first_patch, False, claims)
        # A claim passes, and so may an early mistake, but the base would be gone for good.
        is_early = any(version <= each + VERSIONS_TO_NOTICE for each in base)
        if is_cutting and (is_early or any(each.anchor for each in claims)):
            yield Kept(base, few, False, claims)
            yield Kept(base, version, False, claims)
        else:
            yield Kept(last, first_patch, False, claims)
    for first_patch in few, version + 1 - _PATCHES_WITHOUT_ANCHOR // 8, version:
        yield Kept(frozenset(), first_patch, False, claims)
    for count in range(len(claims), -1, -1) if not is_cutting else ():
        yield Kept(frozenset(), version + 1, False, claims[:count])
