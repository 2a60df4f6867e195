"""The merged patches that a node holds, at most one from each base, with their statements."""

import threading
from collections.abc import Callable
from pathlib import Path

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import limits
from pulsenet._format.holdings import Span
from pulsenet._format.merge import BASE_VERSION, SignedMerge, verify_merge
from pulsenet._format.wire import MOST_MERGE_REQUESTS
from pulsenet._os import files
from pulsenet._store.blobs import Blobs

_SUFFIX = ".signed"


class Merges:
    """A thread-safe folder of merges. A statement is written first, and counts with its blob."""

    def __init__(self, folder: Path, channel: bytes, on_loss: Callable[[Path], None]) -> None:
        self.blobs = Blobs(folder, on_loss)  # Filed under their bases.
        self.spans: tuple[Span, ...] = ()
        self._lock = threading.Lock()
        self._signed: dict[int, SignedMerge] = {}
        for path in folder.glob(f"*{_SUFFIX}"):
            try:
                signed = verify_merge(channel, files.read_file(path, limits.STATEMENT_BYTES))
                self._signed[signed.merge.base] = signed
            except (BadDataError, NewerFormatError):
                path.unlink()

    def get(self, base: int) -> SignedMerge | None:
        return self._signed.get(base)

    def expect(self, signed: SignedMerge) -> None:
        with self._lock:
            files.write_file(self._path(signed.merge.base), signed.encoded)
            self._signed[signed.merge.base] = signed

    def take_stock(self) -> None:
        with self._lock:
            roots, merges = self.blobs.roots(), (each.merge for each in self._signed.values())
            held = (merge.span for merge in merges if roots.get(merge.base) == merge.patch.root)
            self.spans = tuple(sorted(held, key=lambda span: span.base))

    def collect(self, oldest: int, room: float) -> None:
        """Drop those that end before `oldest`, and then the stalest until the rest fit."""
        with self._lock:
            merges = [signed.merge for signed in self._signed.values()]
            merges.sort(key=lambda m: (m.version < oldest, m.base != BASE_VERSION, -m.version))
            for rank, merge in enumerate(merges):
                room -= merge.patch.size
                if merge.version < oldest or rank >= MOST_MERGE_REQUESTS or (rank > 1 and room < 0):
                    del self._signed[merge.base]
                    self._path(merge.base).unlink(missing_ok=True)
            self.blobs.keep(lambda base: base in self._signed)
        self.take_stock()

    def _path(self, base: int) -> Path:
        return self.blobs.folder / f"{base:012}{_SUFFIX}"
