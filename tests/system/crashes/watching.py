"""Mirror in a `Disk` every system call that changes one folder, and every write through a mapping.

That is all it knows of pulsenet. At the end it compares the two, to show that it missed nothing.
"""

import io
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from pulsenet._os.mapping import Mapping
from system.crashes.disk import Resize, Write, read_entry, read_image

_ALIASES = {"replace": "rename", "remove": "unlink", "fdatasync": "fsync", "ftruncate": "truncate"}
_CALLS = "open write pwrite truncate rename link symlink unlink mkdir rmdir fsync chmod"


class Mutation(NamedTuple):
    verb: str
    path: Path
    write: Write | None = None

    @property
    def needs_space(self):
        return self.verb in ("create", "write", "link", "symlink", "mkdir")

    def __str__(self):
        return f"{self.verb} {self.path}"


@contextmanager
def watching(folder, disk, before):
    """`before` hears of each mutation ahead of it, and may raise `OSError` to refuse it."""
    calls = _Calls(folder, disk, before)
    names = {name: name for name in _CALLS.split()} | _ALIASES
    buffered = partial(_open_buffered, io.open)
    with (
        mock.patch.multiple(os, **{name: getattr(calls, to) for name, to in names.items()}),
        mock.patch.object(Mapping, "window", lambda *arguments: calls.window(*arguments)),
        mock.patch("io.open", buffered),
        mock.patch("builtins.open", buffered),
    ):
        yield
    unseen = {str(entry.path) for entry in set(disk.image()) ^ set(read_image(folder))}
    assert not unseen, f"the disk model missed a write to {sorted(unseen)}"


class _Calls:
    def __init__(self, folder, disk, before):
        self._folder, self._disk, self._before = folder, disk, before
        self._os = SimpleNamespace(**{name: getattr(os, name) for name in _CALLS.split()})
        self._window = Mapping.window

    def open(self, name, flags, mode=0o777, *, dir_fd=None):
        call = partial(self._os.open, name, flags, mode, dir_fd=dir_fd)
        if not flags & (os.O_CREAT | os.O_TRUNC):
            return call()
        path = self._inside(name, dir_fd)
        if flags & os.O_TRUNC and self._exists(path):
            return self._change("truncate", path, call, Resize(0))
        return self._create("create", path, call)

    def write(self, descriptor, data):
        call = partial(self._os.write, descriptor, data)
        if not (path := self._inside(descriptor)):
            return call()
        write = Write(os.lseek(descriptor, 0, os.SEEK_CUR), bytes(data))
        return self._change("write", path, call, write)

    def pwrite(self, descriptor, data, offset):
        call = partial(self._os.pwrite, descriptor, data, offset)
        return self._change("write", self._inside(descriptor), call, Write(offset, bytes(data)))

    @contextmanager
    def window(self, mapping, offset, size):
        """It counts as one write, at its end. One that is refused never reaches the file."""
        with self._window(mapping, offset, size) as view:
            try:
                yield view
            finally:
                if path := self._inside(mapping.path):
                    written = bytes(view)
                    view[:] = self._disk.live[self._disk.find(path)][offset : offset + size]
                    write = partial(view.__setitem__, slice(None), written)
                    self._change("write", path, write, Write(offset, written))

    def truncate(self, file, size):
        call = partial(self._os.truncate, file, size)
        return self._change("truncate", self._inside(file), call, Resize(size))

    def mkdir(self, name, mode=0o777, *, dir_fd=None):
        call = partial(self._os.mkdir, name, mode, dir_fd=dir_fd)
        self._create("mkdir", self._inside(name, dir_fd), call)

    def symlink(self, target, name, target_is_directory=False):
        self._create("symlink", self._inside(name), partial(self._os.symlink, target, name))

    def chmod(self, name, mode, **options):
        self._os.chmod(name, mode, **options)
        if path := self._inside(name):
            self._disk.modes[self._disk.find(path)] = read_entry(self._folder.parent, path).mode

    def link(self, source, name):
        old, new = self._inside(source), self._inside(name)
        if new:
            self._before(Mutation("link", new))
        self._os.link(source, name)
        if new:
            self._disk.name(new, self._disk.find(old))

    def rename(self, source, name):
        old, new = self._inside(source), self._inside(name)
        if new:
            self._before(Mutation("rename", new))
        self._os.rename(source, name)
        if new:
            self._disk.rename(old, new)

    def unlink(self, name, *, dir_fd=None):
        self._remove("unlink", name, dir_fd)

    def rmdir(self, name, *, dir_fd=None):
        self._remove("rmdir", name, dir_fd)

    def fsync(self, descriptor):
        if (path := self._inside(descriptor)) and self._disk.is_dirty(path):
            self._before(Mutation("fsync", path))
            self._disk.sync(path)

    def _create(self, verb, path, call):
        if not path or self._exists(path) or not self._exists(path.parent):
            return call()
        self._before(Mutation(verb, path))
        result = call()
        self._disk.create(*read_entry(self._folder.parent, path))
        return result

    def _change(self, verb, path, call, change):
        if not path:
            return call()
        self._before(Mutation(verb, path, change if verb == "write" else None))
        result = call()
        self._disk.change(path, change)
        return result

    def _remove(self, verb, name, dir_fd):
        path = self._inside(name, dir_fd)
        if self._exists(path):
            self._before(Mutation(verb, path))
        getattr(self._os, verb)(name, dir_fd=dir_fd)
        if path:
            self._disk.name(path, None)

    def _exists(self, path):
        return path and os.path.lexists(self._folder.parent / path)

    def _inside(self, file, dir_fd=None):
        """The model's path for a name or a descriptor, or None if it is not in the model."""
        path = _path_of(file) if dir_fd is None else _path_of(dir_fd) / file
        is_inside = path.is_relative_to(self._folder) or path == self._folder.parent
        return path.relative_to(self._folder.parent) if is_inside else None


def _path_of(file):
    return Path(f"/proc/self/fd/{file}").readlink() if isinstance(file, int) else Path(file)


class _Raw(io.FileIO):
    """Python's own files call the C library directly."""

    def write(self, data):
        return os.write(self.fileno(), data)

    def truncate(self, size=None):
        os.ftruncate(self.fileno(), self.tell() if size is None else size)


def _open_buffered(real, file, mode="r", buffering=-1, encoding=None, *more, **options):
    if not set(mode) & set("wax+"):
        return real(file, mode, buffering, encoding, *more, **options)
    raw = _Raw(file, mode.replace("t", ""), opener=lambda name, flags: os.open(name, flags, 0o666))
    binary = io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)
    return binary if "b" in mode else io.TextIOWrapper(binary, encoding, *more, **options)
