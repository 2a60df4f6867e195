"""The packs in a folder, and which segment is in which. A pack is never changed."""

import os
import threading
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
        self._live: dict[str, set[bytes]] = {}  # What each pack still offers. Oldest first.
        self._torn = set[str]()

    def hashes(self) -> set[bytes]:
        """What the packs hold, once the folder has been looked at afresh."""
        with self._lock:
            with os.scandir(self._folder) as entries:
                names = {each.name for each in entries if each.name.endswith(SUFFIX)}
            self._forget(self._indexes.keys() - names)
            for name in sorted(names - self._indexes.keys() - self._torn):
                if index := self._read_index(name):
                    self._learn(name, index)
            return set(self._homes)

    def contents(self) -> dict[str, list[bytes]]:
        """The hashes in each pack."""
        return {name: _hashes_in(index) for name, index in sorted(self._indexes.copy().items())}

    def find(self, segment_hash: bytes) -> tuple[str, Entry] | None:
        with self._lock:
            name = self._homes.get(segment_hash)
            return (name, pack.entry_for(self._indexes[name], segment_hash)) if name else None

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
                self._live[name].remove(segment_hash)
                if not self._live[name]:
                    (self._folder / name).unlink(missing_ok=True)
                    del self._indexes[name], self._live[name]

    def discard(self, damaged: bytes) -> None:
        """Drop a damaged segment, and any others in its pack that are damaged too."""
        if found := self.find(damaged):
            self._on_loss(self._folder / found[0])
            with suppress(OSError):
                self.remove(damaged)
                self.trim([found[0]], lambda segment_hash: segment_hash != damaged)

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
            self._on_loss(path)
            try:
                path.unlink()
            except OSError:  # A disk that is read-only must not stop the start.
                self._torn.add(name)
        return None

    def _learn(self, name: str, index: bytes) -> None:
        self._indexes[name], self._live[name] = index, {*_hashes_in(index)}
        self._homes |= {each: name for each in self._live[name] if each not in self._homes}

    def _forget(self, names: set[str]) -> None:
        """Take packs as gone. Others may have some of their segments."""
        if not (names := names & self._indexes.keys()):
            return
        for name in names:
            del self._indexes[name], self._live[name]
        self._homes = {each: name for name in reversed(self._live) for each in self._live[name]}


def _read(descriptor: int, entry: Entry) -> Packed:
    payload = files.read_at(descriptor, entry.offset, entry.length)
    if pack.checksum(payload) != entry.checksum:
        raise BadDataError("A segment does not match its checksum.")
    return Packed(entry.hash, entry.size, payload)


def _name_of(index: bytes) -> str:
    return digest(index).hex() + SUFFIX


def _hashes_in(index: bytes) -> list[bytes]:
    return [entry[0] for entry in pack.ENTRY.iter_unpack(index[pack.COUNT.size :])]
