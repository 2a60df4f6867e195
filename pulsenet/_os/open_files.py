"""Whether a file may be written over without anybody seeing it change.

A loaded model maps its file, so patching that file would silently change the model.
"""

import fcntl
import os
import signal
import stat
from pathlib import Path

from pulsenet._os import files

# Where a write lease proves it. A network or overlay file system can hide a reader.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs"}


def sees_all_readers(folder: Path) -> bool:
    device = folder.stat().st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = {line.split(" - ")[1].split()[0] for line in mounts if line.split()[2] == number}
    return bool(kinds) and kinds <= _LOCAL


def is_unused(path: Path) -> bool:
    """Whether it is sure that nobody has the file open. Move it out of sight before asking."""
    try:
        with files.opened(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                return False
            probe_lease(descriptor, fcntl.F_WRLCK)
    except OSError:
        return False
    return True


def probe_lease(descriptor: int, kind: int) -> None:
    """Take a lease and give it back. Raises `BlockingIOError` if an open file stands in the way."""
    # An open during the probe signals us, and the default signal, SIGIO, would kill.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, kind)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
