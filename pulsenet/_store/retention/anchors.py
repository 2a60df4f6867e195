"""When to keep a version whole."""

from collections.abc import Iterable, Set

from pulsenet._format.record import Record

ANCHORS_KEPT = 2  # The older one lets a join that has begun finish.

_MOST_STEPS = 50  # A join spends a pass of CPU time on each patch since its anchor.
_MOST_PATCH_SHARE = 0.5  # Of the dense size: it bounds the bytes of a join, and the disk.


def should_flag(
    history: Iterable[Record], patch_bytes: int, dense_bytes: int, every: int | None
) -> bool:
    """Whether the publisher's next version, after `history` (newest first), is an anchor."""
    for steps, record in enumerate(history, start=1):
        if steps >= (every or _MOST_STEPS):
            return True
        if record.anchor:
            return not every and patch_bytes >= _MOST_PATCH_SHARE * dense_bytes
        patch_bytes += record.patch_bytes
    return True


def needs_anchor(history: Iterable[Record], whole_anchors: Set[int], patches: Set[int]) -> bool:
    """Whether a node should cut an anchor of its version, which is the first in `history`.

    It should if the publisher has flagged one since its last, or if damage has left its store
    unable to rebuild that version. Either way it needs no download.
    """
    for record in history:
        if record.version in whole_anchors:
            return False
        if record.anchor or record.version not in patches:
            return True
    return True
