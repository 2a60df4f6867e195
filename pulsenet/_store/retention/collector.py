"""Cut anchors, and collect what is spare or no longer fits. Only the replica's owner may."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._format.layout import Layout, Segment
from pulsenet._os.pool import OnProgress
from pulsenet._store.planner import Route
from pulsenet._store.replica import Copy, Replica
from pulsenet._store.retention import policy
from pulsenet._store.retention.anchors import needs_anchor
from pulsenet._store.retention.policy import Kept
from pulsenet._store.retention.space import Room


def collect_garbage(replica: Replica, on_progress: OnProgress) -> None:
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
            replica.mark_suspect()
            return
    elif is_due:
        folder.sync()
    store.keep_manifest(record, folder.manifest)
    store.manifests.keep(lambda version: version >= record.version)
    _collect(replica, next(_choices(replica)))
    replica.copies.sweep(folder.path)
    replica.collected = folder.path, losses


def make_room(replica: Replica, size: int, dense: int, keeps_patch: bool = False) -> Room:
    """Free `size` bytes in the store, and room for a copy of `dense`, giving up the least.

    If nothing would do, nothing is given up. The result says what is left before those bytes.
    With `keeps_patch`, the newest patch stays, which neighbours may be about to ask for.
    """
    room = replica.room(dense)
    if room.left < size and room.surplus > dense / 20:
        _drop_spare_copies(replica)
        room = replica.room(dense)
    last = replica.position - keeps_patch
    if room.left >= size or room.left + replica.store.size_up_to(last) < size:
        return room
    is_last_way = not replica.current and replica.store.route_to(replica.position)
    for kept in _choices(replica):
        if kept.first_patch > last + 1 or (is_last_way and not kept.is_harmless):
            break
        _collect(replica, kept)
        if (room := replica.room(dense)).left >= size:
            break
    return room


def require_room(replica: Replica, size: int, dense: int) -> Room:
    """As `make_room`, but raise if the limit is passed. A disk may take more than it says."""
    room = make_room(replica, size, dense)
    if room.within_limit < size:
        raise room.refusal(size - room.within_limit - replica.store.size_up_to(replica.position))
    return room


class Allowance(NamedTuple):
    spare_bytes: int
    is_tight: bool  # Each downloaded segment must go as soon as the draft has it.


def make_room_for_route(replica: Replica, route: Route, wanted: Sequence[Segment]) -> Allowance:
    store, own, dense = replica.store, replica.holdings, route.target.dense_bytes
    blobs = (store.blob_of(step) for step in route.steps if not own.has(step))
    sizes = [blob.stored_size if blob else route.cost for blob in blobs]  # No merge is known yet.
    patches = round(min(sum(sizes), route.cost))
    if not route.start.is_remote:
        if replica.room(dense).left < patches:
            store.drop_downloads(replica.position, set())
        return Allowance(require_room(replica, patches, dense).left - patches, False)
    begun = store.segments.size_of(store.downloaded_segments())
    size = patches + max(policy.packed_bytes(wanted) - begun, 0)
    if (left := make_room(replica, size, dense).left) >= size:
        return Allowance(left - size, False)
    _drop_spare_copies(replica)
    return Allowance(require_room(replica, patches - begun, dense).left - patches + begun, True)


def make_room_for_anchor(replica: Replica, layout: Layout) -> bool:
    record, dense = replica.copy.record if replica.copy else None, layout.dense_bytes
    patch = record.patch.size if record and record.patch else 0
    size = policy.packed_bytes(layout.segments) + policy.headroom(dense, patch)
    return make_room(replica, size, dense, keeps_patch=True).left >= size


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
    return policy.choices(replica.position, whole, replica.in_demand, replica.kept_for_good)


def _collect(replica: Replica, kept: Kept) -> None:
    if replica.current and not kept.is_harmless:
        replica.current.folder.sync()  # It may now be the only way to this version.
    dense = replica.copy.record.dense_bytes if replica.copy else 0
    replica.store.collect(kept, replica.position, dense)
    replica.note_collected()


def _drop_spare_copies(replica: Replica) -> None:
    replica.copies.sweep(replica.copy.folder.path if replica.copy else None, spares=0)
