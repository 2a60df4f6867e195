"""What the kernel tells of who has a file open. It tells only the file's owner.

A loaded model maps its file, so patching that file would silently change the model.
"""

import fcntl
import os
import signal
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from pulsenet._os import files

# Where a lease proves it. A network or overlay file system can hide a reader.
_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs"}
_LOCAL = {*_DISKS, "tmpfs"}


def sees_all_readers(folder: Path) -> bool:
    return _file_system(folder.stat().st_dev) in _LOCAL


def is_on_tmpfs(path: Path) -> bool:
    return _file_system(path.stat().st_dev) == "tmpfs"


def is_on_local_disk(folder: Path) -> bool:
    return _file_system(folder.stat().st_dev) in (*_DISKS, "overlay", "zfs", "f2fs")


def is_unused(path: Path) -> bool:
    """Whether it is sure that nobody has the file open. Move it out of sight before asking."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), files.opened(path, flags) as descriptor:
        status = os.fstat(descriptor)
        is_own = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        return is_own and _is_leasable(descriptor, fcntl.F_WRLCK) is True
    return False


def is_open(path: Path) -> bool:
    """Whether the file is known to be open or mapped."""
    with suppress(OSError), files.opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        return _is_leasable(descriptor, fcntl.F_WRLCK) is False
    return False


def has_writer(descriptor: int) -> bool:
    """Whether the file is known to be open for writing."""
    return _is_leasable(descriptor, fcntl.F_RDLCK) is False


def shows_any_write(descriptor: int) -> bool:
    """Whether a write from now on is sure to move the file's time. On a disk, a new map's does."""
    is_on_disk = _file_system(os.fstat(descriptor).st_dev) in _DISKS
    return is_on_disk and _is_leasable(descriptor, fcntl.F_RDLCK) is True


def _is_leasable(descriptor: int, kind: int) -> bool | None:
    """Whether no open file stands in the way of a lease, or None if the kernel does not say."""
    try:
        # An open during the probe signals us, and the default signal, SIGIO, would kill.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, kind)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        # NFS refuses every lease for which its server has given no delegation.
        is_remote = _file_system(os.fstat(descriptor).st_dev) not in (*_LOCAL, "overlay")
        return False if isinstance(error, BlockingIOError) and not is_remote else None
    return True


@cache
def _file_system(device: int) -> str | None:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        return next((m.split(" - ")[1].split()[0] for m in mounts if m.split()[2] == number), None)
    return None
