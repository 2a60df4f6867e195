"""Leases on folders, as `flock` locks.

The kernel keeps them, so a lease ends with its holder and outlasts a restart of the node.
"""

import fcntl
import os
from pathlib import Path


def hold(folder: Path) -> int | None:
    """Keep a version's folder as it is until the descriptor is closed. None if it is gone."""
    return _lock(folder, fcntl.LOCK_SH)


def claim(folder: Path) -> int | None:
    """Have a folder alone until the descriptor is closed. None if it is held, or gone."""
    return _lock(folder, fcntl.LOCK_EX)


def is_held(folder: Path) -> bool:
    """Only for a retired folder: the probe itself turns a new lease away."""
    if (descriptor := claim(folder)) is not None:
        os.close(descriptor)
    return descriptor is None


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
