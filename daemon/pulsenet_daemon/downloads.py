"""Bring patches, manifests and segments into the store. What is there already is not fetched."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import trio

from pulsenet._disk.blobfile import BlobFile
from pulsenet._errors import BadDataError
from pulsenet._format.blob import Blob
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Segment
from pulsenet._format.manifest import Manifest
from pulsenet._format.record import Record
from pulsenet._format.wire import GetChunk, GetChunkList, GetSegment, Holdings
from pulsenet._rules.planner import has_patch, has_whole
from pulsenet._store.blobs import Blobs
from pulsenet._store.store import Store
from pulsenet_daemon.fetching import Fetch, Want
from pulsenet_daemon.neighbours import Neighbours
from pulsenet_daemon.work import Activity


class _BlobDownload:
    def __init__(
        self, into: Blobs, version: int, blob: Blob, holds: Callable[[Holdings, int], bool]
    ) -> None:
        self._into, self._version, self._blob = into, version, blob
        self._offered = lambda holdings: holds(holdings, version)
        self._file: BlobFile | None = None
        self.chunks: list[Want] = []
        request = GetChunkList(version, blob.root)
        self.chunk_list = Want(request, blob.list_size, self._offered, self._begin)

    def finish(self) -> None:
        if self._file and all(want.done for want in self.chunks):
            self._into.add(self._version, self._blob, self._file.path)

    def _begin(self, hashes: bytes) -> None:
        if digest(hashes) != self._blob.root:
            raise BadDataError("A list of chunks does not match its hash.")
        self._file = self._into.begin(self._version, self._blob, hashes)
        for chunk in self._file.bad_chunks():
            request = GetChunk(self._version, self._blob.root, chunk)
            take = partial(self._file.write_chunk, chunk)
            self.chunks.append(Want(request, self._blob.extent(chunk)[1], self._offered, take))


class Downloads:
    """Each call gets what it can. The caller looks in the store for the outcome."""

    def __init__(self, store: Store, neighbours: Neighbours, activity: Activity) -> None:
        self._store, self._neighbours, self._activity = store, neighbours, activity

    async def patches(self, records: Sequence[Record]) -> None:
        into = self._store.patches
        wanted = [_BlobDownload(into, r.version, r.patch, has_patch) for r in records if r.patch]
        await self._blobs("Downloading patches", wanted)

    async def manifest(self, record: Record) -> None:
        wanted = _BlobDownload(self._store.manifests, record.version, record.manifest, has_whole)
        await self._blobs("Downloading a manifest", [wanted])

    async def segments(self, version: int, manifest: Manifest, wanted: Iterable[Segment]) -> None:
        held = await trio.to_thread.run_sync(self._store.segments.hashes)
        sizes = {manifest.hash_of(segment): segment.size for segment in wanted}
        wants = [
            Want(
                GetSegment(segment_hash),
                size + 1,
                partial(has_whole, version=version),
                partial(self._store.segments.put_checked, segment_hash, size),
            )
            for segment_hash, size in sizes.items()
            if segment_hash not in held
        ]
        await self._fetch(f"Downloading version {version}", wants)

    async def _blobs(self, activity: str, wanted: Sequence[_BlobDownload]) -> None:
        await self._fetch(activity, [download.chunk_list for download in wanted])
        await self._fetch(activity, [chunk for download in wanted for chunk in download.chunks])
        for download in wanted:
            await trio.to_thread.run_sync(download.finish)

    async def _fetch(self, activity: str, wants: Sequence[Want]) -> None:
        with self._activity.showing(activity) as on_progress:
            await Fetch(wants, on_progress).run(self._neighbours)
