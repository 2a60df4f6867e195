"""Answer neighbours' requests. Nothing is sent that has not just been checked."""

from pulsenet import _codec
from pulsenet._checkpoint.parallel import scratch
from pulsenet._disk.blobfile import BlobFile
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import messages, wire
from pulsenet._format.wire import NOT_HELD
from pulsenet._store.replica import Replica


def answer(replica: Replica, encoded: bytes) -> bytes:
    """A request that makes no sense here may be from a later release, so it is only declined."""
    try:
        return _find(replica, messages.decode_any(encoded, wire.Request, "A request")) or NOT_HELD
    except (PulsenetError, OSError):
        return NOT_HELD


def _find(replica: Replica, request: wire.Request) -> bytes | None:
    store = replica.store
    match request:
        case wire.GetRecords(first, last):
            versions = range(first, last + 1)[: wire.RECORDS_PER_REPLY]
            held = filter(None, map(store.chain.get, versions))
            return messages.encode(wire.Records(tuple(signed.encoded for signed in held)))
        case wire.GetChunkList(version, root):
            return store.read_blob(version, root, lambda file: file.hashes)
        case wire.GetChunk(version, root, chunk):
            return store.read_blob(version, root, lambda file: _chunk(file, chunk))
        case wire.GetSegment(segment_hash):
            return store.segments.packed(segment_hash) or _pack(replica, segment_hash)


def _chunk(file: BlobFile, chunk: int) -> bytes:
    return file.read_chunk(chunk) if chunk < file.blob.chunks else NOT_HELD


def _pack(replica: Replica, segment_hash: bytes) -> bytes | None:
    copy = replica.copy
    if not copy or not (segment := copy.folder.manifest.find(segment_hash)):
        return None
    plain = scratch(segment.size)
    try:
        copy.folder.read_checked(segment, plain)
    except BadDataError:
        if not copy.damaged_files:
            replica.doubt(copy)
        return None
    return _codec.pack(plain, segment.dtype)
