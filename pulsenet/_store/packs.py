"""The packs in a folder, and which segment is in which. A pack is never changed."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pulsenet._errors import BadDataError
from pulsenet._format import bundles, limits, pack
from pulsenet._format.hashing import digest
from pulsenet._format.pack import Entry, Packed
from pulsenet._os import files

SUFFIX = ".pack"
_LONGEST_INDEX = pack.ENTRY.size * limits.SEGMENT_BYTES // bundles.ENTRY_BYTES


class Packs:
    """Any thread may use it."""

    def __init__(self, folder: Path, on_loss: Callable[[Path], None]) -> None:
        self._folder, self._on_loss, self._lock = folder, on_loss, threading.Lock()
        self._indexes: dict[str, bytes] = {}  # By the pack's name.
        self._homes: dict[bytes, str] = {}  # By the segment's hash. The oldest pack is the safest.
        self._residents = Counter[str]()

    def hashes(self) -> set[bytes]:
        """What the packs hold, once the folder has been looked at afresh."""
        with self._lock:
            with os.scandir(self._folder) as entries:
                names = {each.name for each in entries if each.name.endswith(SUFFIX)}
            self._forget(self._indexes.keys() - names)
            for name in sorted(names - self._indexes.keys()):
                if index := self._read_index(name):
                    self._learn(name, index)
            return set(self._homes)

    def contents(self) -> dict[str, list[bytes]]:
        """The hashes in each pack."""
        return {name: _hashes_in(index) for name, index in sorted(self._indexes.copy().items())}

    def find(self, segment_hash: bytes) -> tuple[str, Entry] | None:
        name = self._homes.get(segment_hash, "")
        index = self._indexes.get(name)
        return (name, pack.entry_for(index, segment_hash)) if index else None

    def read(self, segment_hash: bytes) -> Packed | None:
        """A segment whose payload is as it was written. A damaged one is removed."""
        while found := self.find(segment_hash):
            name, entry = found
            try:
                with files.opened(f"{self._folder}/{name}") as descriptor:
                    return _read(descriptor, entry)
            except FileNotFoundError:  # Its segments may have moved to another just now.
                with self._lock:
                    self._forget({name})
            except BadDataError:
                self.discard(segment_hash)
        return None

    def add(self, segments: Sequence[Packed], durable: bool = False) -> str:
        index = pack.index_of(segments)
        name, data = _name_of(index), b"".join((index, *(each.payload for each in segments)))
        files.write_file(self._folder / name, data, durable=durable)
        with self._lock:
            self._learn(name, index)
        return name

    def remove(self, segment_hash: bytes) -> None:
        """Stop offering a segment. Its room is free once its pack is empty, or has been trimmed."""
        with self._lock:
            if name := self._homes.pop(segment_hash, None):
                self._residents[name] -= 1
                if not self._residents[name]:
                    (self._folder / name).unlink(missing_ok=True)
                    del self._indexes[name], self._residents[name]

    def discard(self, damaged: bytes) -> None:
        """Drop a damaged segment, and any others in its pack that are damaged too."""
        if found := self.find(damaged):
            self._on_loss(self._folder / found[0])
            with suppress(OSError):
                self.trim([found[0]], lambda segment_hash: segment_hash != damaged)
            with self._lock:
                if self._homes.get(damaged) == found[0]:  # The disk has refused.
                    del self._homes[damaged]
                    self._residents[found[0]] -= 1

    def check_index(self, name: str) -> None:
        """Write a pack anew if its index has decayed since that was read."""
        if index := self._indexes.get(name):
            with suppress(FileNotFoundError, BadDataError):
                if files.read_file(self._folder / name, len(index)) != index:
                    self._on_loss(self._folder / name)
                    self.trim([name], lambda _: True)

    def trim(self, names: Iterable[str], is_wanted: Callable[[bytes], bool]) -> None:
        """Replace packs by ones that have only their sound and wanted segments."""
        gone = set[str]()
        try:
            for name in names:
                staying = self._sound(name, is_wanted)
                if not staying or self.add(staying, durable=True) != name:
                    (self._folder / name).unlink(missing_ok=True)
                    gone.add(name)
        finally:
            with self._lock:
                self._forget(gone)

    def _sound(self, name: str, is_wanted: Callable[[bytes], bool]) -> list[Packed]:
        index, found = self._indexes.get(name, b""), []
        wanted = [entry for entry in pack.entries_in(index) if is_wanted(entry.hash)]
        with suppress(FileNotFoundError), files.opened(self._folder / name) as descriptor:
            for entry in wanted:
                with suppress(BadDataError):
                    found.append(_read(descriptor, entry))
        return found

    def _read_index(self, name: str) -> bytes | None:
        path = self._folder / name
        with suppress(FileNotFoundError):
            with suppress(BadDataError), files.opened(path) as descriptor:
                (count,) = pack.COUNT.unpack(files.read_at(descriptor, 0, pack.COUNT.size))
                length = pack.COUNT.size + min(count * pack.ENTRY.size, _LONGEST_INDEX)
                if _name_of(index := files.read_at(descriptor, 0, length)) == name:
                    return index
            path.unlink()
            self._on_loss(path)
        return None

    def _learn(self, name: str, index: bytes) -> None:
        self._indexes[name] = index
        homeless = dict.fromkeys((h for h in _hashes_in(index) if h not in self._homes), name)
        self._homes |= homeless
        self._residents[name] += len(homeless)

    def _forget(self, names: set[str]) -> None:
        """Take packs as gone. Others may have some of their segments."""
        if not (names := names & self._indexes.keys()):
            return
        indexes = {name: index for name, index in self._indexes.items() if name not in names}
        homes = {h: name for name in reversed(indexes) for h in _hashes_in(indexes[name])}
        self._homes, self._residents = homes, Counter(homes.values())
        self._indexes = indexes


def _read(descriptor: int, entry: Entry) -> Packed:
    payload = files.read_at(descriptor, entry.offset, entry.length)
    if pack.checksum(payload) != entry.checksum:
        raise BadDataError("A segment does not match its checksum.")
    return Packed(entry.hash, entry.size, payload)


def _name_of(index: bytes) -> str:
    return digest(index).hex() + SUFFIX


def _hashes_in(index: bytes) -> list[bytes]:
    return [entry[0] for entry in pack.ENTRY.iter_unpack(index[pack.COUNT.size :])]
