"""Read all that a node holds, a little at a time, to find damage that left no other trace.

It checks as a neighbour's request does, so it may run in any thread beside the replica's owner.
"""

from collections.abc import Iterator
from functools import partial

from pulsenet._errors import BadDataError
from pulsenet._os.blobfile import BlobFile
from pulsenet._os.pool import scratch
from pulsenet._store.blobs import Blobs
from pulsenet._store.replica import Replica

_FILE_COST = 256 << 10  # Opening a file and checking a signature take as long as hashing this.


def scrub(replica: Replica) -> Iterator[int]:
    """One pass. After each piece of work it gives the cost, in bytes."""
    store = replica.store
    yield from _copy(replica)
    for segment_hash in sorted(store.segments.hashes()):
        yield _FILE_COST + 2 * len(store.segments.packed(segment_hash) or b"")
    for blobs in store.patches, store.merges.blobs, store.manifests, store.anchors:
        yield from _blobs(blobs)
    store.chain.newest_gap()  # So that it knows which records to miss next time.
    for version in store.chain.expected():
        if store.chain.repair(version) and version <= store.chain.head_version:
            store.note_loss(f"The record of version {version}")
        yield _FILE_COST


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


def _blobs(blobs: Blobs) -> Iterator[int]:
    for version, root in sorted(blobs.roots().items()):
        file = blobs.open(version, root, verify=False)
        yield _FILE_COST
        if file:
            yield from _chunks(file, partial(blobs.open, version, root))


def _chunks(file: BlobFile, discard_if_damaged: partial[BlobFile | None]) -> Iterator[int]:
    try:
        for chunk in range(file.blob.chunks):
            yield len(file.read_chunk(chunk))
    except (BadDataError, FileNotFoundError):
        discard_if_damaged()
