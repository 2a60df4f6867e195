"""Find what a neighbour asks for. Nothing is sent that has not just been checked."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, takewhile

from pulsenet import _codec
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import bundles, messages, wire
from pulsenet._format.bitsets import numbers_in
from pulsenet._format.hashing import nth_hash
from pulsenet._format.holdings import SEGMENTS, Part
from pulsenet._format.manifest import Manifest
from pulsenet._format.wire import NOT_HELD
from pulsenet._os.blobfile import BlobFile
from pulsenet._os.pool import scratch
from pulsenet._store.replica import Replica
from pulsenet._store.retention.anchors import ANCHORS_KEPT

Named = wire.GetRecords | wire.GetMerge | wire.GetChunkList | wire.GetChunk | wire.GetSegment


class Answers:
    """Replies from the local store. The calls block, and are safe in any thread."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._store = replica, replica.store
        self._recent = deque[Manifest](maxlen=ANCHORS_KEPT)

    def named(self, request: Named) -> bytes:
        with suppress(PulsenetError, OSError):
            return self._find(request) or NOT_HELD
        return NOT_HELD

    def numbered(self, part: Part, root: bytes, piece: int) -> bytes:
        """The reply for a piece that this node chose: its number, then its bytes."""
        if part.kind != SEGMENTS:
            found = self.named(wire.GetChunk(part, root, piece))
        elif manifest := self.manifest(part.version, root):
            found = self.named(wire.GetSegment(nth_hash(manifest.hashes, piece)))
        else:
            found = NOT_HELD
        return found and piece.to_bytes(wire.PIECE_NUMBER_BYTES) + found

    def bundle(self, manifest: Manifest, pieces: int) -> bytes:
        """The reply with those of a manifest's segments that are held."""
        payloads = {}
        with suppress(PulsenetError, OSError):
            for piece in numbers_in(pieces):
                if payload := self._segment(nth_hash(manifest.hashes, piece)):
                    payloads[piece] = payload
        return bundles.encode_reply(payloads)

    def manifest(self, version: int, state: bytes) -> Manifest | None:
        at_hand = *(copy.folder.manifest for copy in self._replica.sources), *self._recent.copy()
        if found := next((each for each in at_hand if each.state == state), None):
            return found
        with suppress(PulsenetError, OSError):
            record = self._store.chain.record(version)
            if record and record.state == state and (found := self._store.manifest(record)):
                self._recent.append(found)
        return found

    def _find(self, request: Named) -> bytes | None:
        store = self._store
        match request:
            case wire.GetRecords(first, last, newest):
                versions: Iterable[int] = range(first, last + 1)
                if newest:
                    versions = takewhile(lambda v: v >= first, store.chain.files.versions(last))
                wanted = sorted(islice(versions, wire.RECORDS_PER_REPLY))
                held = filter(None, map(store.chain.get, wanted))
                return messages.encode(wire.Records(tuple(signed.encoded for signed in held)))
            case wire.GetMerge(base):
                signed = store.merges.get(base)
                return signed.encoded if signed else None
            case wire.GetChunkList(part, root):
                return store.read_blob(part, root, lambda file: file.hashes)
            case wire.GetChunk(part, root, chunk):
                return store.read_blob(part, root, lambda file: _chunk(file, chunk))
            case wire.GetSegment(segment_hash):
                return self._segment(segment_hash)

    def _segment(self, segment_hash: bytes) -> bytes | None:
        return self._store.segments.packed(segment_hash) or self._pack(segment_hash)

    def _pack(self, segment_hash: bytes) -> bytes | None:
        for copy in self._replica.sources:
            if segment := copy.folder.manifest.find(segment_hash):
                break
        else:
            return None
        plain = scratch(segment.size)
        try:
            copy.folder.read_checked(segment, plain)
        except BadDataError:
            if not copy.damaged_files:
                self._replica.mark_suspect(copy)
            return None
        return _codec.pack(plain, segment.dtype)


def _chunk(file: BlobFile, chunk: int) -> bytes:
    return file.read_chunk(chunk) if chunk < file.blob.chunks else NOT_HELD
