"""The records that a node holds, one file for each. The head only ever moves to a descendant."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pulsenet._disk import files
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import limits
from pulsenet._format.record import Record, Signed, verify_record

_CACHED = 1024


class ForkError(PulsenetError):
    def __init__(self, version: int) -> None:
        super().__init__(
            f"The chain has forked: two different histories lead to version {version}. "
            "A trainer was restored from a backup, or two use one key. Keep one trainer, and start "
            "each peer that is on the other history with an empty data folder and its ticket."
        )


class Chain:
    """Safe to read from any thread while another writes."""

    def __init__(self, folder: Path, channel: bytes) -> None:
        self.channel, self._folder = channel, folder
        self._writing, self._caching = threading.Lock(), threading.Lock()
        self._cache: OrderedDict[int, Signed] = OrderedDict()
        folder.mkdir(exist_ok=True)
        files.remove_temporaries(folder)
        self._versions = self._on_disk()
        # A damaged record still shows that its number is taken.
        self.highest = max(self._versions, default=0)
        self.head: Signed | None = None
        newest_first = map(self.get, sorted(self._versions, reverse=True))
        self.head = next(filter(None, newest_first), None)

    @property
    def head_version(self) -> int:
        return self.head.version if self.head else 0

    def get(self, version: int) -> Signed | None:
        if (head := self.head) and head.version == version:  # No neighbour could fill this one in.
            return head
        with self._caching:
            signed = self._cache.get(version)
        if signed is None and version in self._versions:
            if signed := self._read(version):
                self._remember(signed)
            else:
                self._versions.discard(version)
        return signed

    def record(self, version: int) -> Record | None:
        signed = self.get(version)
        return signed.record if signed else None

    def history(self, version: int | None = None) -> Iterator[Record]:
        """From a version, by default the head, back to the first gap."""
        signed = self.head if version is None else self.get(version)
        while signed:
            yield signed.record
            signed = self.get(signed.version - 1)

    def extend(self, records: Sequence[Signed]) -> None:
        """Add records, oldest first. An empty chain starts from any."""
        with self._writing:
            for signed in records:
                if self.head and signed.version <= self.head.version:
                    self.check_agrees(signed)
                    continue
                if self.head and not signed.follows(self.head):
                    raise ForkError(signed.version)
                self._write(signed, durable=True)
                self.head, self.highest = signed, max(self.highest, signed.version)
                self._forget(signed.version - limits.RECORDS_KEPT)

    def check_agrees(self, signed: Signed) -> None:
        held = self.get(signed.version)
        if held and held.id != signed.id:
            raise ForkError(signed.version)

    def newest_gap(self) -> int | None:
        """The newest version below the head whose record is wanted and not held."""
        wanted = self._wanted()
        if len(self._versions) >= len(wanted):
            return None
        return next((version for version in wanted if version not in self._versions), None)

    def fill_in(self, records: Sequence[Signed]) -> None:
        """Add ancestors of records that are held, given oldest first."""
        with self._writing:
            for signed in reversed(records):
                child = self.get(signed.version + 1)
                is_wanted = signed.version in self._wanted() and not self.get(signed.version)
                if is_wanted and child and child.follows(signed):
                    self._write(signed, durable=False)

    def damaged(self) -> list[int]:
        """Read every record again, and write back those of the damaged that are still in memory."""
        with self._writing:
            found = [v for v in sorted(self._on_disk() | self._versions) if not self._read(v)]
            for version in found:
                if signed := self.get(version):
                    self._write(signed, durable=True)
                elif version in self._wanted():  # Now a gap, which a neighbour fills in.
                    self._path(version).unlink(missing_ok=True)
            return found

    def _on_disk(self) -> set[int]:
        return {int(path.name) for path in self._folder.iterdir() if path.name.isdecimal()}

    def _wanted(self) -> range:
        """The versions whose records are kept, newest first."""
        head = self.head_version
        return range(head, max(head - limits.RECORDS_KEPT, 0), -1)

    def _read(self, version: int) -> Signed | None:
        try:
            with self._path(version).open("rb") as file:
                signed = verify_record(self.channel, file.read(limits.RECORD_BYTES + 1))
        except (BadDataError, FileNotFoundError):
            return None
        return signed if signed.version == version else None

    def _write(self, signed: Signed, *, durable: bool) -> None:
        files.write_file(self._path(signed.version), signed.encoded, durable=durable)
        self._versions.add(signed.version)
        self._remember(signed)

    def _remember(self, signed: Signed) -> None:
        with self._caching:
            self._cache[signed.version] = signed
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)

    def _forget(self, version: int) -> None:
        if version in self._versions:
            self._versions.discard(version)
            self._path(version).unlink(missing_ok=True)

    def _path(self, version: int) -> Path:
        return self._folder / f"{version:012}"
