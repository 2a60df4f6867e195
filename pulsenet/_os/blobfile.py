"""A blob in a file: its data, its chunks' hashes, and a footer. It can check itself."""

import os
from pathlib import Path

from pulsenet._errors import BadDataError
from pulsenet._format import limits
from pulsenet._format.blob import FOOTER, Blob, chunk_size_for
from pulsenet._format.hashing import HASH_BYTES, digest, nth_hash
from pulsenet._os import files


def seal(path: Path, chunk_size: int | None = None) -> Blob:
    """Turn a file of data into a blob file."""
    with files.opened(path, os.O_RDWR) as descriptor:
        size = os.fstat(descriptor).st_size
        chunk_size = chunk_size or chunk_size_for(size)
        hashes = b"".join(
            digest(files.read_at(descriptor, offset, min(chunk_size, size - offset)))
            for offset in range(0, size, chunk_size)
        )
        files.write_at(descriptor, size, hashes + FOOTER.pack(size, chunk_size))
    return Blob(digest(hashes), size, chunk_size)


class BlobFile:
    """A blob's file. It keeps no descriptor open, so any number may be in use, from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        length = path.stat().st_size
        if length < FOOTER.size:
            raise self._damage()
        size, chunk_size = FOOTER.unpack(self.read_at(length - FOOTER.size, FOOTER.size))
        if not limits.LEAST_CHUNK_BYTES <= chunk_size <= limits.SEGMENT_BYTES:
            raise self._damage()
        list_size = -(-size // chunk_size) * HASH_BYTES
        if size + list_size + FOOTER.size != length or list_size > limits.CHUNK_LIST_BYTES:
            raise self._damage()
        self.hashes = self.read_at(size, list_size)
        self.blob = Blob(digest(self.hashes), size, chunk_size)

    @classmethod
    def begin(cls, path: Path, blob: Blob, hashes: bytes) -> "BlobFile":
        """Make a file for chunks to be written into, keeping any that it already has."""
        with files.opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
            files.write_at(descriptor, blob.size, hashes + FOOTER.pack(blob.size, blob.chunk_size))
            os.ftruncate(descriptor, blob.stored_size)
        return cls(path)

    def read_at(self, offset: int, size: int) -> bytes:
        with files.opened(self.path) as descriptor:
            return files.read_at(descriptor, offset, size)

    def read_chunk(self, chunk: int) -> bytes:
        data = self.read_at(*self.blob.extent(chunk))
        if not self._matches(chunk, data):
            raise self._damage()
        return data

    def write_chunk(self, chunk: int, data: bytes) -> None:
        if not self._matches(chunk, data):
            raise BadDataError("A chunk does not match its hash.")
        with files.opened(self.path, os.O_WRONLY) as descriptor:
            files.write_at(descriptor, self.blob.extent(chunk)[0], data)

    def bad_chunks(self) -> list[int]:
        return [chunk for chunk in range(self.blob.chunks) if not self._is_sound(chunk)]

    def verify(self) -> None:
        if self.bad_chunks():
            raise self._damage()

    def _is_sound(self, chunk: int) -> bool:
        try:
            self.read_chunk(chunk)
        except BadDataError:
            return False
        return True

    def _matches(self, chunk: int, data: bytes) -> bool:
        return digest(data) == nth_hash(self.hashes, chunk)

    def _damage(self) -> BadDataError:
        return BadDataError(f"{self.path} is damaged or cut short.")
