"""Read all that a node holds, to find silent damage: at once for `verify`, or slowly by `scrub`.

The checks are those of a neighbour's request, so they may run beside the replica's owner.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._os.blobfile import BlobFile
from pulsenet._os.pool import OnProgress, for_each, scratch
from pulsenet._store.blobs import Blobs
from pulsenet._store.replica import Replica
from pulsenet._store.store import Store

_FILE_COST = 256 << 10  # Opening a file and checking a signature take as long as hashing this.


class _Check(NamedTuple):
    """One read of the store. It drops what it finds damaged."""

    run: Callable[[], object]
    size: int = 0
    overhead: int = _FILE_COST


def verify(replica: Replica, on_progress: OnProgress) -> list[str]:
    """Hash everything on disk, and name what is damaged or gone."""
    store, held = replica.store, replica.holdings
    store.restore_folders()
    patches = {version for first, last in held.patches for version in range(first, last + 1)}
    expected = {
        store.patches: ("patch", patches),
        store.merges.blobs: ("merged patch", {span.base for span in held.merged}),
        store.manifests: ("manifest", {*held.copies}),
        store.anchors: ("anchor", {*held.anchors, *store.anchors.roots()}),
    }
    # What is evicted during the pass is no loss, so only the checks add to these.
    lost = {blobs: versions - blobs.roots().keys() for blobs, (_, versions) in expected.items()}
    records = list[int]()
    checks = _checks(store, records.append, lambda blobs, version: lost[blobs].add(version))
    for_each(list(checks), lambda check: check.run(), on_progress)
    lost[store.anchors] |= expected[store.anchors][1] - store.whole_anchors().keys()
    found = [f"the record of version {version}" for version in sorted(records)]
    for blobs, (kind, _) in expected.items():
        found += (f"the {kind} of version {version}" for version in sorted(lost[blobs]))
    if found:
        replica.collected = None
    replica.mark_suspect()
    replica.inspect(on_progress)
    replica.take_stock()
    if copy := replica.copy:
        found += (f"{name} of version {copy.record.version}" for name in copy.damaged_files)
    elif replica.position:
        found.append(f"the working copy of version {replica.position}")
    return found


def scrub(replica: Replica) -> Iterator[int]:
    """Make one pass, and yield the cost in bytes after each piece of work."""
    store = replica.store

    def note_record(version: int) -> None:
        if version <= store.chain.head_version:
            store.note_loss(f"The record of version {version}")

    yield from _copy(replica)
    store.chain.newest_gap()  # This tells the chain which records to expect.
    for check in _checks(store, note_record, lambda *_: None):
        check.run()
        yield check.size + check.overhead


def _checks(
    store: Store, on_bad_record: Callable[[int], None], on_bad_blob: Callable[[Blobs, int], None]
) -> Iterator[_Check]:
    def check_chunk(blobs: Blobs, version: int, file: BlobFile, chunk: int) -> None:
        try:
            file.read_chunk(chunk)
        except FileNotFoundError:  # It was collected meanwhile.
            pass
        except BadDataError:
            if not blobs.open(version, file.blob.root):  # It may have been replaced meanwhile.
                on_bad_blob(blobs, version)

    def check_record(version: int) -> None:
        if store.chain.repair(version):
            on_bad_record(version)

    for run, size in store.segments.checks():
        yield _Check(run, size, _FILE_COST + size)  # It counts twice, since it is unpacked too.
    for blobs in store.shelves:
        for version, root in sorted(blobs.roots().items()):
            if not (file := blobs.open(version, root, verify=False)):
                on_bad_blob(blobs, version)
                continue
            for chunk in range(file.blob.chunks):
                if file.path.exists():  # It may be collected during a slow pass.
                    run = partial(check_chunk, blobs, version, file, chunk)
                    yield _Check(run, file.blob.extent(chunk)[1], 0 if chunk else _FILE_COST)
    yield from (_Check(partial(check_record, version)) for version in store.chain.expected())


def _copy(replica: Replica) -> Iterator[int]:
    if not (copy := replica.current):
        return
    folder, layout = copy.folder, copy.folder.manifest.layout
    try:
        for file in layout.files:
            folder.check_header(file)
            yield _FILE_COST + len(file.header)
        for segment in layout.segments:
            if replica.current is not copy:  # The next was hashed as it was made.
                return
            folder.read_checked(segment, scratch(segment.size))
            yield max(segment.size, _FILE_COST // 8)
    except BadDataError:
        replica.mark_suspect(copy)
