"""The link `current`, which is not moved under a load that is going through it.

A loader opens each shard by way of the link, so a move between two would give it two versions.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from time import sleep

from pulsenet._checkpoint.folder import Folder
from pulsenet._os import files, open_files

CURRENT = "current"
SGLANG = "sglang"  # A link beside it, to the version that SGLang was given last.
COPY = re.compile(r"v(?P<version>\d+)-[0-9a-f]{8}")

_POLL_SECONDS = 0.005
_QUIET_SECONDS = 0.1  # A link that is in steady use is moved in a shorter and shorter lull.
_BUILDING_SECONDS = 1  # A loader builds its model between the config and the first shard.
_SHARD_SECONDS = 10  # A process that keeps a shard open for longer is taken to be no loader.
_LONGEST_SECONDS = 120


def linked_copy(folder: Path, name: str = CURRENT) -> Path | None:
    """What `current` or another link names, if a node made it."""
    link = folder / name
    target = str(link.readlink()) if link.is_symlink() else ""
    return folder / target if COPY.fullmatch(target) else None


class Link:
    """It reads the link only if that has been replaced, so its access time shows others' use."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CURRENT
        self._known: tuple[object, Path | None] = None, None

    @property
    def target(self) -> Path | None:
        """The copy's own path, which for one in memory is behind a second link."""
        if (stamp := self._stamp()) != self._known[0]:
            self._known = stamp, linked_copy(self._path.parent)
        named = self._known[1]
        return named.readlink() if named and named.is_symlink() else named

    def point_at(self, copy: Path | None) -> None:
        if copy is None:
            self._path.unlink(missing_ok=True)
        elif copy != self.target:
            if not os.path.lexists(named := self._path.with_name(copy.name)) and named != copy:
                named.symlink_to(copy)
            with files.temporary(self._path.parent) as link:
                link.symlink_to(copy.name)
                _forget_use(link)
                link.replace(self._path)
            self._known = self._stamp(), named

    def let_loads_finish(self, linked: Folder, new: Folder) -> None:
        """Wait, for a bounded time, until nobody is between the first file and the last."""
        shards = [linked.path / file.name for file in linked.manifest.layout.files if file.header]
        has_new_files = _all_but_weights(linked) != _all_but_weights(new)
        if len(shards) < 2 and not has_new_files:
            return
        longest_lull = _BUILDING_SECONDS if has_new_files else _QUIET_SECONDS
        opened, quiet, unmoved = list[bool](), 0.0, 0.0
        for turn in range(int(_LONGEST_SECONDS / _POLL_SECONDS)):
            before, opened = opened, [*map(open_files.is_open, shards)]
            is_used = _forget_use(self._path)
            quiet = 0 if is_used or opened != before else quiet + _POLL_SECONDS
            unmoved = 0 if opened != before else unmoved + _POLL_SECONDS
            is_halfway = any(opened) and not opened[-1] and unmoved < _SHARD_SECONDS
            lull = longest_lull - turn * _POLL_SECONDS / 20 if turn or is_used else 0
            if quiet >= lull and not is_halfway:
                return
            sleep(_POLL_SECONDS)

    def _stamp(self) -> object:
        with suppress(FileNotFoundError):
            return (status := self._path.lstat()).st_ino, status.st_mtime_ns
        return None


def _all_but_weights(folder: Folder) -> tuple[tuple[str, bytes], ...]:
    manifest = folder.manifest
    return manifest.hashes_in({file.name for file in manifest.layout.files if not file.header})


def _forget_use(link: Path) -> bool:
    """Whether the link has been followed since the last call. Only its first use sets its time."""
    with suppress(OSError):
        if (status := link.lstat()).st_atime_ns:
            os.utime(link, ns=(0, status.st_mtime_ns), follow_symlinks=False)
            return True
    return False
