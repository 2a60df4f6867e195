"""A folder of blob files, at most one for each version, each named by its version and root."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pulsenet._errors import BadDataError
from pulsenet._format.blob import Blob
from pulsenet._os import blobfile, files
from pulsenet._os.blobfile import BlobFile

_NAME = re.compile(r"(?P<version>\d+)-(?P<root>[0-9a-f]{64})(?P<part>\.part)?")


class Blobs:
    def __init__(self, folder: Path, on_loss: Callable[[Path], None]) -> None:
        self.folder, self._on_loss = folder, on_loss
        folder.mkdir(exist_ok=True)
        files.remove_temporaries(folder)
        files.sync(folder)  # A node that was killed may have left a name unsynced.

    def roots(self) -> dict[int, bytes]:
        names = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.iterdir()))
        return {int(n["version"]): bytes.fromhex(n["root"]) for n in names if not n["part"]}

    def open(self, version: int, root: bytes, *, verify: bool = True) -> BlobFile | None:
        """Open a blob, or return None if it is not held. A damaged one is discarded."""
        path = self._path(version, root)
        try:
            file = BlobFile(path)
            if file.blob.root == root and not (verify and file.bad_chunks()):
                return file
        except FileNotFoundError:
            return None
        except BadDataError:
            pass
        self.discard(path)
        return None

    def read(self, version: int, root: bytes, what: Callable[[BlobFile], bytes]) -> bytes | None:
        """Read from a blob, even one that is still downloading. `what` checks what it reads."""
        # The unfinished file first, since it may become the finished one at any moment.
        with suppress(FileNotFoundError, BadDataError):
            unfinished = BlobFile(self._path(version, root).with_suffix(".part"))
            if unfinished.blob.root == root:
                return what(unfinished)
        if file := self.open(version, root, verify=False):
            try:
                return what(file)
            except BadDataError:
                self.discard(file.path)
            except FileNotFoundError:  # It was collected just now.
                pass
        return None

    def discard(self, damaged: Path) -> None:
        """Turn a damaged blob into an unfinished download, so only its bad chunks are fetched."""
        with suppress(FileNotFoundError):
            damaged.replace(damaged.with_suffix(".part"))
            self._on_loss(damaged)

    def temporary(self) -> AbstractContextManager[Path]:
        return files.temporary(self.folder)

    def add(self, version: int, blob: Blob, sealed: Path) -> Path:
        path = self._path(version, blob.root)
        files.commit(sealed, path)
        for other in self.folder.glob(f"{version:012}-*"):
            if other != path:
                other.unlink(missing_ok=True)
        return path

    def put(self, version: int, data: bytes, chunk_size: int | None = None) -> Blob:
        with self.temporary() as path:
            path.write_bytes(data)
            blob = blobfile.seal(path, chunk_size)
            self.add(version, blob, path)
        return blob

    def begin(self, version: int, blob: Blob, hashes: bytes) -> BlobFile:
        """Start or resume a download. `add` ends it."""
        path = self._path(version, blob.root).with_suffix(".part")
        for other in set(self.folder.glob(f"{version:012}-*.part")) - {path}:
            other.unlink(missing_ok=True)
        try:
            return BlobFile.begin(path, blob, hashes)
        except BadDataError:  # It lies on a bad sector.
            path.unlink()
            return BlobFile.begin(path, blob, hashes)

    def keep(self, wanted: Callable[[int], bool]) -> None:
        for path in self._others(wanted):
            path.unlink(missing_ok=True)

    def freed_by(self, wanted: Callable[[int], bool]) -> int:
        return sum(map(files.disk_use, self._others(wanted)))

    def _others(self, wanted: Callable[[int], bool]) -> list[Path]:
        names = ((path, _NAME.fullmatch(path.name)) for path in self.folder.iterdir())
        return [path for path, name in names if name and not wanted(int(name["version"]))]

    def _path(self, version: int, root: bytes) -> Path:
        return self.folder / f"{version:012}-{root.hex()}"
