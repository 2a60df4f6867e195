"""A model of one folder on a disk: what programs see, and what a crash may leave of it.

An inode holds bytes (a file), a dict (a folder) or a str (a link). Only `fsync` of that very inode
makes a change durable, which is all that POSIX promises and less than any real file system does.
"""

import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from annexes import ANNEX

SECTOR = 512
_PARENT = "PARENT"  # In a link's text, since each run is in another folder.


class Write(NamedTuple):
    offset: int
    data: bytes

    def onto(self, old):
        head = old[: self.offset].ljust(self.offset, b"\0")
        return head + self.data + old[self.offset + len(self.data) :]


class Resize(NamedTuple):
    size: int

    def onto(self, old):
        return old[: self.size].ljust(self.size, b"\0")


class Names(NamedTuple):
    inodes: dict  # None removes a name.

    def onto(self, old):
        return {name: inode for name, inode in (old | self.inodes).items() if inode is not None}


class Entry(NamedTuple):
    """An image is a tuple of these, each folder ahead of what it holds."""

    path: Path
    content: bytes | str | None  # None for a folder.
    mode: int


@dataclass
class Disk:
    """Inode 0 is the folder's parent, so that the folder's own name can be lost too."""

    live: dict = field(default_factory=lambda: {0: {}})
    synced: dict = field(default_factory=lambda: {0: {}})
    modes: dict = field(default_factory=dict)
    unsynced: tuple = ()  # Pairs of an inode and a change.

    @classmethod
    def holding(cls, image):
        disk = cls()
        for entry in image:
            disk.create(*entry)
        return cls(disk.live, dict(disk.live), disk.modes)

    def copy(self):
        return Disk(dict(self.live), dict(self.synced), dict(self.modes), self.unsynced)

    def find(self, path):
        inode = 0
        for name in path.parts:
            inode = self.live[inode][name]
        return inode

    def create(self, path, content, mode):
        inode = len(self.live)
        self.live[inode] = self.synced[inode] = {} if content is None else content
        self.modes[inode] = mode
        self.name(path, inode)

    def name(self, path, inode):
        self.change(path.parent, Names({path.name: inode}))

    def rename(self, old, new):
        inode = self.find(old)
        if old.parent == new.parent:
            self.change(old.parent, Names({old.name: None, new.name: inode}))
        else:
            self.name(new, inode)
            self.name(old, None)

    def change(self, path, change):
        inode = self.find(path)
        self.live[inode] = change.onto(self.live[inode])
        self.unsynced += ((inode, change),)

    def is_dirty(self, path):
        return self.find(path) in dict(self.unsynced)

    def sync(self, path):
        inode = self.find(path)
        self.synced[inode] = self.live[inode]
        self.unsynced = tuple(each for each in self.unsynced if each[0] != inode)

    def image(self):
        return tuple(self._entries(self.live, 0, Path()))

    def after_power_loss(self, chance, names=0, data=0):
        """Each unsynced change of names, and each sector of data, survives at the given odds.

        Nothing in the annex does, since it stands for memory.
        """
        inodes = dict(self.synced)
        for inode, change in self.unsynced:
            for piece in _pieces(change, len(inodes[inode])):
                if chance.random() < (names if isinstance(piece, Names) else data):
                    inodes[inode] = piece.onto(inodes[inode])
        return tuple(e for e in self._entries(inodes, 0, Path()) if ANNEX not in e.path.parts)

    def _entries(self, inodes, folder, path):
        for name, inode in sorted(inodes[folder].items()):
            is_folder = isinstance(inodes[inode], dict)
            yield Entry(path / name, None if is_folder else inodes[inode], self.modes[inode])
            if is_folder:
                yield from self._entries(inodes, inode, path / name)


def _pieces(change, size):
    if not isinstance(change, Write):
        yield change
        return
    start, end = change.offset, change.offset + len(change.data)
    if end > size:
        yield Resize(end)
    for sector in range(start - start % SECTOR, end, SECTOR):
        offset = max(sector, start)
        yield Write(offset, change.data[offset - start : sector + SECTOR - start])


def read_entry(parent, path):
    real = parent / path
    mode = real.lstat().st_mode
    if stat.S_ISLNK(mode):
        return Entry(path, str(real.readlink()).replace(str(parent), _PARENT), mode)
    return Entry(path, None if stat.S_ISDIR(mode) else real.read_bytes(), mode)


def read_image(folder):
    paths = sorted([folder, *folder.rglob("*")]) if folder.exists() else []
    return tuple(read_entry(folder.parent, path.relative_to(folder.parent)) for path in paths)


def write_image(parent, image):
    for path, content, mode in image:
        if isinstance(content, str):
            (parent / path).symlink_to(content.replace(_PARENT, str(parent)))
            continue
        if content is None:
            (parent / path).mkdir()
        else:
            (parent / path).write_bytes(content)
        (parent / path).chmod(stat.S_IMODE(mode))
