"""The real file system, made repeatable, with folders that can fill up."""

# pathlib is patched here, and is too slow for checks that run after every job.
# ruff: noqa: PTH115, PTH116, PTH123, PTH208

import errno
import os
import random
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from stat import S_ISDIR
from unittest import mock

from annexes import annexes_in_data_folders
from pulsenet._os.mapping import Mapping


class Disk:
    def __init__(self, chance):
        self._kind = chance.choice(["ext4", "ext4", "tmpfs", "overlay"])  # As the nodes are told.
        self._is_cached = chance.random() < 0.7  # Whether retired copies are still in memory.
        self._odds_of_memory, self._chance = (
            chance.choice([0, 0.6, 1]),
            random.Random(chance.random()),
        )
        self._fewest_bundles = chance.choice([64, 2, 1])  # With fewer, segments share packs.
        self.touches = Counter()  # By file. They stand in for its times.
        self.writes_left = {}  # By folder, for those that are filling up.

    @contextmanager
    def mounted(self):
        pwrite, write_bytes, window = os.pwrite, Path.write_bytes, Mapping.window

        def repeatable_stat(path, **options):
            return Status(os.stat(path, **options), path, self.touches)

        def sorted_iterdir(path):
            return (path / name for name in sorted(os.listdir(path)))

        def limited_pwrite(descriptor, *arguments):
            if self.writes_left:
                self._spend(Path(f"/proc/self/fd/{descriptor}").readlink())
            return pwrite(descriptor, *arguments)

        def limited_write_bytes(path, data):
            self._spend(path)
            return write_bytes(path, data)

        def limited_window(mapping, *extent):
            self._spend(mapping.path)  # As on a disk that copies what is written over.
            return window(mapping, *extent)

        with (
            annexes_in_data_folders(lambda: self._chance.random() < self._odds_of_memory),
            mock.patch("pulsenet._format.bundles._FEWEST", self._fewest_bundles),
            mock.patch.object(Mapping, "window", limited_window),
            mock.patch.object(Mapping, "is_cached", lambda *_: self._is_cached),
            mock.patch.object(Path, "__truediv__", cache(Path.__truediv__)),  # For speed alone.
            mock.patch.object(Path, "stat", repeatable_stat),
            mock.patch.object(Path, "iterdir", sorted_iterdir),
            mock.patch.object(Path, "write_bytes", limited_write_bytes),
            mock.patch.object(os, "pwrite", limited_pwrite),
            mock.patch("pulsenet._os.open_files._file_system", lambda device: self._kind),
        ):
            yield

    def _spend(self, path):
        for folder in filter(path.is_relative_to, self.writes_left):
            if not self.writes_left[folder]:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.writes_left[folder] -= 1


class Status:
    """Real times move in ticks, so whether a change shows would depend on the machine."""

    def __init__(self, real, path, touches):
        self._real, self._path, self._touches = real, path, touches
        self.st_mode = real.st_mode

    def __getattr__(self, name):
        return getattr(self._real, name)

    @property
    def st_ctime_ns(self):
        if S_ISDIR(self.st_mode):
            return hash(frozenset(os.listdir(self._path)))
        return self._touches[self._path]

    st_mtime_ns = st_ctime_ns


def bytes_in(folder):
    with os.scandir(folder) as entries:
        return sum(
            bytes_in(each) if each.is_dir(follow_symlinks=False) else os.lstat(each).st_size
            for each in entries
        )


def contents(folder):
    """Of a working copy, which has no folders in it."""
    found = {}
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with open(entry, "rb", buffering=0) as file:
                found[entry.name] = file.read()
    return found


def link_in(folder):
    try:
        return os.readlink(f"{folder}/weights/current")
    except FileNotFoundError:
        return None


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
