"""The packed segments of anchors, by the hash of their plain bytes.

One that comes alone is a file of that name. Those of a bundle share a pack.
"""

import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import partial
from pathlib import Path

from pulsenet import _codec
from pulsenet._errors import BadDataError
from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._format.pack import ENTRY, Packed, checksum
from pulsenet._os import files
from pulsenet._os.pool import scratch
from pulsenet._store.packs import Packs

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
        self._checksums: dict[bytes, int] = {}  # Of the single files that this process has written.
        folder.mkdir(exist_ok=True)
        files.remove_temporaries(folder)
        self._packs = Packs(folder, self._note_loss)
        self._packs.hashes()

    def hashes(self) -> set[bytes]:
        return self._packs.hashes() | self._singles()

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
        return sum(
            found[1].length + ENTRY.size
            if (found := self._packs.find(each))
            else files.disk_use(self._path(each))
            for each in hashes
        )

    def read(self, segment_hash: bytes, buffer: memoryview) -> bytes | None:
        """Fill the buffer and return the payload, or None. A damaged one is removed."""
        return self._read(segment_hash, lambda _: buffer)

    def packed(self, segment_hash: bytes) -> bytes | None:
        """As `read`, for a caller who wants only the payload. A checksum spares unpacking it."""
        if found := self._packs.read(segment_hash):
            return found.payload
        if (known := self._checksums.get(segment_hash)) is not None:
            with suppress(FileNotFoundError, BadDataError):
                if checksum(payload := self._read_single(segment_hash).payload) == known:
                    return payload
        return self._read(segment_hash, scratch)

    def put(self, bundle: Sequence[Packed]) -> None:
        """Write segments, durable only after `sync`: one wait for many files is far cheaper."""
        if len(bundle) > 1:
            self._packs.add(bundle)
        elif bundle:
            ((segment_hash, size, payload),) = bundle
            files.write_file(self._path(segment_hash), _SIZE.pack(size) + payload, durable=False)
            self._checksums[segment_hash] = checksum(payload)
        self._edits += len(bundle)

    def sync(self, hashes: Iterable[bytes], may_stop: Callable[[], None] = lambda: None) -> None:
        names = {found[0] if (found := self._packs.find(h)) else h.hex() for h in hashes}
        for name in sorted(names):
            may_stop()
            files.sync(self._folder / name)
        files.sync(self._folder)

    def keep(self, wanted: Set[bytes]) -> None:
        self._edits += not wanted <= self.hashes()  # Somebody else has removed some.
        for segment_hash in self._singles() - wanted:
            self._remove_single(segment_hash)
        packs = self._packs.contents()
        unused = [name for name, hashes in packs.items() if wanted.isdisjoint(hashes)]
        mixed = [name for name, hashes in packs.items() if not wanted >= {*hashes}]
        try:
            self._packs.trim(unused, wanted.__contains__)
            with suppress(OSError):  # On a full disk, these only take more room than they need.
                self._packs.trim(sorted({*mixed} - {*unused}), wanted.__contains__)
        finally:
            self._edits += len(mixed)

    def remove(self, segment_hash: bytes) -> None:
        self._packs.remove(segment_hash)
        self._remove_single(segment_hash)

    def checks(self) -> Iterator[tuple[Callable[[], object], int]]:
        """For each file, a call that unpacks all of it and drops what is damaged, and its size."""
        self._packs.hashes()
        for name, hashes in self._packs.contents().items():
            yield partial(self._check_pack, name, hashes), files.disk_use(self._folder / name)
        for each in sorted(self._singles()):
            yield partial(self._read, each, scratch), files.disk_use(self._path(each))

    def _check_pack(self, name: str, hashes: Iterable[bytes]) -> None:
        self._packs.check_index(name)
        for segment_hash in hashes:
            self._read(segment_hash, scratch)

    def _singles(self) -> set[bytes]:
        with os.scandir(self._folder) as entries:
            return {bytes.fromhex(each.name) for each in entries if _NAME.fullmatch(each.name)}

    def _read(self, segment_hash: bytes, buffer_of: Callable[[int], memoryview]) -> bytes | None:
        found = self._packs.read(segment_hash)
        if not (found or os.access(f"{self._folder}/{segment_hash.hex()}", os.F_OK)):
            return None  # The usual case in a cut, and several times quicker than a failed read.
        try:
            _, size, payload = found or self._read_single(segment_hash)
            if len(buffer := buffer_of(size)) != size:
                raise BadDataError("A segment is of the wrong size.")
            unpack(payload, segment_hash, buffer)
        except FileNotFoundError:
            return None
        except BadDataError:
            if found:
                self._packs.discard(segment_hash)
            else:
                self._remove_single(segment_hash)
                self._on_loss(self._path(segment_hash))
            return None
        return payload

    def _read_single(self, segment_hash: bytes) -> Packed:
        with files.opened(self._path(segment_hash)) as descriptor:
            (size,) = _SIZE.unpack(files.read_at(descriptor, 0, _SIZE.size))
            length = min(os.fstat(descriptor).st_size - _SIZE.size, limits.PAYLOAD_BYTES + 1)
            return Packed(segment_hash, size, files.read_at(descriptor, _SIZE.size, max(length, 0)))

    def _remove_single(self, segment_hash: bytes) -> None:
        self._path(segment_hash).unlink(missing_ok=True)
        self._checksums.pop(segment_hash, None)
        self._edits += 1

    def _note_loss(self, path: Path) -> None:
        self._edits += 1
        self._on_loss(path)

    def _path(self, segment_hash: bytes) -> Path:
        return self._folder / segment_hash.hex()
