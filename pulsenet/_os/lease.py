"""Leases on folders, as `flock` locks.

The kernel keeps them, so a lease ends with its holder and outlasts a restart of the node.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulsenet._os import files, forks


def hold(folder: Path) -> int | None:
    """Keep a version's folder as it is until the descriptor is closed. None if it is gone."""
    return _lock(folder, fcntl.LOCK_SH)


@contextmanager
def holding(folder: Path) -> Iterator[int | None]:
    """As `hold`, but it ends with the block even for processes that have inherited it."""
    descriptor = hold(folder)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            release(descriptor)


def release(descriptor: int) -> None:
    """End a lease, even for processes that have inherited it."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    forks.close(descriptor)


def claim(folder: Path) -> int | None:
    """Have a folder alone until the descriptor is closed. None if it is held, or gone."""
    return _lock(folder, fcntl.LOCK_EX)


@contextmanager
def taken(folder: Path) -> Iterator[Path | None]:
    """Unless it is held, move a folder out of sight, and afterwards remove it."""
    if (descriptor := claim(folder)) is None:
        yield None
        return
    try:
        hidden = folder.rename(files.hidden(folder.parent))
    finally:
        os.close(descriptor)
    try:
        yield hidden
    finally:
        files.remove(hidden)


def remove_unless_held(folder: Path) -> None:
    with taken(folder):
        pass


def is_held(folder: Path) -> bool:
    """Whether a folder is leased. Ask only of a retired one, since the probe blocks new leases."""
    if (descriptor := claim(folder)) is not None:
        os.close(descriptor)
    return descriptor is None


def holders(folder: Path) -> list[str]:
    """The processes that hold a folder, unless they are in a container that cannot be seen."""
    with suppress(OSError):
        inode, locks = f":{folder.stat().st_ino}", Path("/proc/locks").read_text()
        rows = (line.split() for line in locks.splitlines())
        leases = (row for row in rows if row[1:4] == ["FLOCK", "ADVISORY", "READ"])
        return sorted({_process(row[4]) for row in leases if row[5].endswith(inode)})
    return []


def _process(pid: str) -> str:
    try:
        name = Path("/proc", pid, "comm").read_text(errors="replace").strip()
    except OSError:
        return f"a child of pid {pid}, which has ended"
    return f"{name} (pid {pid})"


def _lock(folder: Path, kind: int) -> int | None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        folder.stat()  # A claimant may have removed it just before the lock was granted.
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError | FileNotFoundError):
            return None
        raise
    return descriptor
