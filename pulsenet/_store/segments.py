"""The packed segments of anchors, each in a file named by the hash of its plain bytes."""

import os
import re
import struct
from collections.abc import Callable, Iterable, Set
from pathlib import Path

from pulsenet import _codec
from pulsenet._errors import BadDataError
from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._os import files
from pulsenet._os.pool import scratch

_NAME = re.compile("[0-9a-f]{64}")
_SIZE = struct.Struct("<I")  # Of the plain bytes, ahead of the payload.


def unpack(payload: bytes, segment_hash: bytes, buffer: memoryview) -> None:
    # A payload that leans on a base could otherwise pass, on what the buffer last held.
    if not _codec.stands_alone(payload):
        raise BadDataError("A segment is not packed on its own.")
    _codec.decode(payload, buffer)
    if digest(buffer) != segment_hash:
        raise BadDataError("A segment does not match its hash.")


class Segments:
    def __init__(self, folder: Path, on_loss: Callable[[Path], None]) -> None:
        self._folder, self._on_loss = folder, on_loss
        self._edits, self._measured = 0, (-1, 0)
        folder.mkdir(exist_ok=True)
        files.remove_temporaries(folder)

    def hashes(self) -> set[bytes]:
        with os.scandir(self._folder) as entries:
            return {bytes.fromhex(each.name) for each in entries if _NAME.fullmatch(each.name)}

    def stamp(self) -> tuple[int, int]:
        """A value that changes when a segment comes or goes."""
        return self._edits, self._folder.stat().st_ctime_ns

    def size(self) -> int:
        """The disk use, cached because each step asks and there may be 100,000 files."""
        if self._measured[0] != (edits := self._edits):
            names = 512 * self._folder.stat().st_blocks
            self._measured = edits, files.disk_use(self._folder) + names
        return self._measured[1]

    def size_of(self, hashes: Iterable[bytes]) -> int:
        return sum(files.disk_use(self._path(each)) for each in hashes)

    def read(self, segment_hash: bytes, buffer: memoryview) -> bytes | None:
        """Fill the buffer and return the payload, or None. A damaged one is removed."""
        return self._read(segment_hash, lambda _: buffer)

    def packed(self, segment_hash: bytes) -> bytes | None:
        """As `read`, for a caller who knows only the hash."""
        return self._read(segment_hash, scratch)

    def put(self, segment_hash: bytes, size: int, payload: bytes) -> None:
        """Write a segment, durable only after `sync`: one wait for many files is far cheaper."""
        files.write_file(self._path(segment_hash), _SIZE.pack(size) + payload, durable=False)
        self._edits += 1

    def put_checked(self, segment_hash: bytes, size: int, payload: bytes) -> None:
        unpack(payload, segment_hash, scratch(size))
        self.put(segment_hash, size, payload)

    def sync(self, hashes: Iterable[bytes], may_stop: Callable[[], None] = lambda: None) -> None:
        for segment_hash in hashes:
            may_stop()
            files.sync(self._path(segment_hash))
        files.sync(self._folder)

    def keep(self, wanted: Set[bytes]) -> None:
        held = self.hashes()
        self._edits += not wanted <= held  # Somebody else has removed some.
        for segment_hash in held - wanted:
            self.remove(segment_hash)

    def remove(self, segment_hash: bytes) -> None:
        self._path(segment_hash).unlink(missing_ok=True)
        self._edits += 1

    def _read(self, segment_hash: bytes, buffer_of: Callable[[int], memoryview]) -> bytes | None:
        path = self._path(segment_hash)
        try:
            with files.opened(path) as descriptor:
                (size,) = _SIZE.unpack(files.read_at(descriptor, 0, _SIZE.size))
                length = min(os.fstat(descriptor).st_size - _SIZE.size, limits.PAYLOAD_BYTES + 1)
                payload = files.read_at(descriptor, _SIZE.size, max(length, 0))
            buffer = buffer_of(size)
            if len(buffer) != size:
                raise BadDataError("A segment is of the wrong size.")
            unpack(payload, segment_hash, buffer)
        except FileNotFoundError:
            return None
        except BadDataError:
            self.remove(segment_hash)
            self._on_loss(path)
            return None
        return payload

    def _path(self, segment_hash: bytes) -> Path:
        return self._folder / segment_hash.hex()
