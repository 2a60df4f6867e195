"""Cut anchors, and collect what is spare or no longer fits. Only the replica's owner may."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._errors import BadDataError
from pulsenet._format.layout import Layout
from pulsenet._rules import budget
from pulsenet._rules.anchoring import needs_anchor
from pulsenet._rules.budget import Kept
from pulsenet._rules.planner import Route
from pulsenet._store.replica import Copy, Replica
from pulsenet._store.space import Room

_SHARE_FOR_PATCHES = 0.03  # Of the dense size. With less, an anchor would be dropped at once.


def tidy(replica: Replica, on_progress: OnProgress) -> None:
    """Make sure that the store can rebuild the current version, then drop what is spare."""
    if not (current := replica.current):
        return
    store, record, folder = replica.store, current.record, current.folder
    losses, layout = store.losses, folder.manifest.layout
    history = store.chain.history(record.version)
    is_due = needs_anchor(history, store.whole_anchors(), store.patches.roots().keys())
    if is_due and make_room_for_anchor(replica, layout):
        try:
            _cut_anchor(replica, current, on_progress)
        except BadDataError:
            replica.doubt()
            return
    elif is_due:
        folder.sync()
    store.keep_manifest(record, folder.manifest)
    store.manifests.keep(lambda version: version >= record.version)
    _collect(replica, next(_choices(replica)))
    replica.copies.sweep(folder.path)
    replica.tidied = folder.path, losses


def make_room(replica: Replica, size: int, dense: int) -> Room:
    """For `size` more bytes in the store and a next copy of `dense`, at the least sacrifice.

    If nothing would do, nothing is given up. The result says what is left before those bytes.
    """
    room = replica.room(dense)
    if room.left >= size or room.left + _expendable(replica) < size:
        return room
    choices = _choices(replica)
    if _is_last_way(replica):
        choices = takewhile(lambda kept: kept.merged, choices)
    for kept in choices:
        _collect(replica, kept)
        if (room := replica.room(dense)).left >= size:
            break
    return room


def require_room(replica: Replica, size: int, dense: int) -> Room:
    """A disk may take more than it says, so only the limit refuses."""
    room = make_room(replica, size, dense)
    if room.within_limit < size:
        raise room.refusal(size - room.within_limit - _expendable(replica))
    return room


class Allowance(NamedTuple):
    spare_bytes: int
    is_tight: bool  # Each downloaded segment must go as soon as the draft has it.


def make_room_for_route(replica: Replica, route: Route, share: float) -> Allowance:
    """`share` is the part of the weights that is still wanted."""
    store, own, dense = replica.store, replica.holdings, route.target.dense_bytes
    blobs = (store.blob_of(step) for step in route.steps if not own.has(step))
    sizes = [blob.stored_size if blob else route.cost for blob in blobs]  # No merge is known yet.
    patches = round(min(sum(sizes), route.cost))
    if not route.start.is_remote:
        if replica.room(dense).left < patches:
            store.drop_downloads(replica.position, set())
        return Allowance(require_room(replica, patches, dense).left - patches, False)
    begun = store.segments.size_of(store.downloaded_segments())
    size = patches + max(round(share * dense * budget.BF16_PACKED) - begun, 0)
    if (left := make_room(replica, size, dense).left) >= size:
        return Allowance(left - size, False)
    replica.copies.sweep(replica.copy.folder.path if replica.copy else None, spares=0)
    return Allowance(require_room(replica, patches - begun, dense).left - patches + begun, True)


def make_room_for_anchor(replica: Replica, layout: Layout) -> bool:
    size = budget.anchor_bytes(layout) + round(_SHARE_FOR_PATCHES * layout.dense_bytes)
    return make_room(replica, size, layout.dense_bytes).left >= size


def _cut_anchor(replica: Replica, copy: Copy, on_progress: OnProgress) -> None:
    store, record, folder = replica.store, copy.record, copy.folder
    try:
        store.pack(folder.manifest.layout, folder.read_checked, on_progress)
    except OSError:  # A quota does not show as a lack of free space, so make room for the next try.
        all_of_it, *less = _choices(replica)
        _collect(replica, next((kept for kept in reversed(less) if kept.anchors), all_of_it))
        raise
    store.add_anchor(record.version, folder.manifest, record.manifest.chunk_size)


def _choices(replica: Replica) -> Iterator[Kept]:
    whole = replica.store.whole_anchors()
    return budget.choices(replica.position, whole, replica.in_demand, replica.kept_for_good)


def _collect(replica: Replica, kept: Kept) -> None:
    if replica.current and not kept.merged:
        replica.current.folder.sync()  # It may now be the only way to this version.
    dense = replica.copy.record.dense_bytes if replica.copy else 0
    replica.store.collect(kept, replica.position, dense)
    replica.note_collected()


def _is_last_way(replica: Replica) -> bool:
    return not replica.current and replica.store.route_to(replica.position) is not None


def _expendable(replica: Replica) -> int:
    return replica.store.size_up_to(replica.position)
