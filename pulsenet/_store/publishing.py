"""Make a checkpoint the next version: store it, rebuild it as a peer would, and only then sign."""

import time
from typing import NamedTuple

from pulsenet._checkpoint.diff import write_patch
from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._checkpoint.replay import Replay
from pulsenet._checkpoint.source import Source
from pulsenet._disk.blobfile import BlobFile
from pulsenet._errors import PulsenetError
from pulsenet._format.blob import Blob
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import Patch
from pulsenet._format.record import Record, Signed, sign_record
from pulsenet._rules.anchoring import should_flag
from pulsenet._store.replica import Copy, Replica
from pulsenet._store.store import Store


class Offer(NamedTuple):
    source: Source
    step: int | None
    labels: dict[str, str]


class _Stored(NamedTuple):
    manifest: Manifest
    replay: Replay
    patch: Blob | None
    patch_bytes: int
    changed: int


def publish(
    replica: Replica, secret: bytes, offer: Offer, anchor_every: int | None, on_progress: OnProgress
) -> Signed:
    """Raises `BadDataError` if the base proves damaged. Nothing is signed then."""
    store, chain, base = replica.store, replica.store.chain, replica.current
    head, layout = chain.head, offer.source.layout
    if chain.head_version < (taken := max(chain.highest, replica.position)):
        raise PulsenetError(
            f"The record of version {taken} is damaged here, and its number must not be used "
            "again. Start a peer that has it, so that it is fetched back."
        )
    version = taken + 1
    try:
        if base and base.record.version == taken:
            stored = _store_patch(store, version, base, offer.source, _half(on_progress, 0))
        else:
            stored = _store_whole(store, version, offer.source, _half(on_progress, 0))
        flagged = should_flag(chain.history(), stored.patch_bytes, layout.dense_bytes, anchor_every)
        record = Record(
            channel=chain.channel,
            version=version,
            parent=head.id if head else None,
            time=max(time.time_ns() // 1_000_000, 0),
            step=offer.step,
            labels=offer.labels,
            state=stored.manifest.state,
            manifest=store.manifests.put(version, stored.manifest.encode()),
            patch=stored.patch,
            anchor=flagged or not stored.patch,
            dense_bytes=layout.dense_bytes,
            patch_bytes=stored.patch_bytes,
            total=layout.weights,
            changed=stored.changed,
        )
        draft = replica.draft(layout)
        try:
            draft.fill(stored.replay.make, _half(on_progress, 1))
            folder = replica.copies.settle(draft, record)
        finally:
            replica.copies.abandon(draft)
        signed = sign_record(secret, record)
        chain.extend([signed])
    except BaseException:
        store.drop_unsigned()
        raise
    replica.switch(record, folder)
    return signed


def _store_patch(
    store: Store, version: int, base: Copy, source: Source, on_progress: OnProgress
) -> _Stored:
    folder = base.folder
    with store.patches.temporary() as path:
        made = write_patch(folder.manifest, folder.read_checked, source, path, on_progress)
        file = BlobFile(store.patches.add(version, made.patch, path))
    replay = Replay(folder.manifest, folder.read, [Patch(file.read_at, file.blob.size)])
    return _Stored(made.manifest, replay, made.patch, made.patch.stored_size, made.changed)


def _store_whole(store: Store, version: int, source: Source, on_progress: OnProgress) -> _Stored:
    manifest, packed_bytes = store.pack(source.layout, source.read_hashed, on_progress)
    source.check_unchanged()
    store.add_anchor(version, manifest)
    replay = Replay(manifest, store.segment_reader(manifest), [])
    fetched = packed_bytes + len(manifest.encode())
    return _Stored(manifest, replay, None, fetched, source.layout.weights)


def _half(on_progress: OnProgress, which: int) -> OnProgress:
    """Show two passes over the weights as one."""
    return lambda done, total: on_progress((which * total + done) // 2, total)
