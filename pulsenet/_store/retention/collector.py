"""Cut anchors, and collect what is spare or no longer fits. Only the replica's owner may."""

from collections.abc import Sequence
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._format.layout import Layout, Segment
from pulsenet._format.manifest import Manifest
from pulsenet._os.pool import OnProgress
from pulsenet._store.planner import Route
from pulsenet._store.replica import Copy, Replica
from pulsenet._store.retention import policy
from pulsenet._store.retention.anchors import needs_anchor
from pulsenet._store.retention.policy import Extent, Kept
from pulsenet._store.retention.space import Room


def collect_garbage(replica: Replica, on_progress: OnProgress) -> None:
    """Make sure that the store can rebuild the current version, then drop what is spare."""
    if not (current := replica.current):
        return
    store, record, folder = replica.store, current.record, current.folder
    situation, layout = replica.situation, folder.manifest.layout
    store.keep_manifest(record, folder.manifest)
    store.manifests.keep(lambda version: version >= record.version)  # Each would pin its segments.
    history = store.chain.history(record.version)
    is_due = needs_anchor(history, store.whole_anchors().keys(), store.patches.roots().keys())
    if is_due and make_room_for_anchor(replica, layout):
        try:
            _cut_anchor(replica, current, on_progress)
        except BadDataError:
            replica.mark_suspect()
            return
    elif is_due:
        folder.sync()
    _collect(replica, replica.choices()[0])
    replica.copies.sweep(folder.path)
    replica.collected = situation


def make_room(replica: Replica, size: int, model: Extent, is_cutting: bool = False) -> Room:
    """Free `size` bytes in the store, and room for a copy of the model, giving up the least.

    If nothing would do, nothing is given up. The result says what is left before those bytes.
    """
    room = replica.room(model)
    if room.left < size and room.surplus > model.dense / 20:
        _drop_spare_copies(replica)
        room = replica.room(model)
    if room.left >= size:
        return room
    choices = replica.choices(is_cutting)
    if room.left + replica.store.freed_by(choices[-1]) < size:
        return room
    is_last_way = not replica.current and replica.store.route_to(replica.position)
    for kept in choices:
        if is_last_way and not kept.is_harmless:
            break
        _collect(replica, kept)
        if (room := replica.room(model)).left >= size:
            break
    return room


def require_room(replica: Replica, size: int, model: Extent) -> Room:
    """As `make_room`, but raise if the limit is passed. A disk may take more than it says."""
    room = make_room(replica, size, model)
    if room.within_limit < size:
        raise room.refusal(size - room.within_limit - replica.store.freed_by(replica.choices()[-1]))
    return room


class Allowance(NamedTuple):
    spare_bytes: int
    is_tight: bool  # Each downloaded segment must go as soon as the draft has it.


def make_room_for_route(
    replica: Replica, route: Route, start: Layout, wanted: Sequence[Segment] | None
) -> Allowance:
    """Make room to download what a route needs for the `wanted` segments, or for all if None."""
    store, own = replica.store, replica.holdings
    model = Extent(route.target.dense_bytes, start.segment_count)
    blobs = (store.blob_of(step) for step in route.steps if not own.has(step))
    sizes = [blob.stored_size if blob else route.cost for blob in blobs]  # No merge is known yet.
    patches = round(min(sum(sizes), route.cost)) + route.target.manifest.stored_size
    if not route.start.is_remote:
        if replica.room(model).left < patches:
            store.drop_downloads(replica.position, set())
        return Allowance(require_room(replica, patches, model).left - patches, False)
    begun = store.segments.size_of(store.downloaded_segments())
    packed = policy.packed_bytes(start.segments if wanted is None else wanted, store.block_bytes)
    size = patches + max(packed - begun, 0)
    if (left := make_room(replica, size, model).left) >= size:
        return Allowance(left - size, False)
    _drop_spare_copies(replica)
    return Allowance(require_room(replica, patches - begun, model).left - patches + begun, True)


def make_room_for_anchor(replica: Replica, layout: Layout) -> bool:
    record = replica.copy.record if replica.copy else None
    size = policy.headroom(layout.dense_bytes, record.patch.size if record and record.patch else 0)
    size += policy.packed_bytes(layout.segments, replica.store.block_bytes)
    size += 2 * Manifest.size_of(layout)  # The anchor's, and the next version's.
    return make_room(replica, size, Extent.of(layout), is_cutting=True).left >= size


def _cut_anchor(replica: Replica, copy: Copy, on_progress: OnProgress) -> None:
    store, record, folder = replica.store, copy.record, copy.folder
    try:
        store.pack(folder.manifest.layout, folder.read_checked, on_progress)
    except OSError:  # A quota does not show as a lack of free space, so make room for the next try.
        all_of_it, *less = replica.choices()
        _collect(replica, next((kept for kept in reversed(less) if kept.anchors), all_of_it))
        raise
    store.add_anchor(record.version, folder.manifest, record.manifest.chunk_size)


def _collect(replica: Replica, kept: Kept) -> None:
    if replica.current and not kept.is_harmless:
        replica.current.folder.sync()  # It may now be the only way to this version.
    dense = replica.copy.record.dense_bytes if replica.copy else 0
    replica.store.collect(kept, replica.position, dense)
    replica.note_collected()


def _drop_spare_copies(replica: Replica) -> None:
    replica.copies.sweep(replica.copy.folder.path if replica.copy else None, spares=0)
