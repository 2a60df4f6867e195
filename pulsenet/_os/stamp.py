"""A file's stamp: what `stat` shows of its changes."""

import os
from typing import NamedTuple


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime: int
    ctime: int  # Also moves with a `chmod` or a rename, and no copy can set it.


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_written_since(stamp: Stamp, descriptor: int) -> bool:
    """Whether the open file has other contents by now. Moving or deleting it does not count."""
    return stamp_of(os.fstat(descriptor))[:3] != stamp[:3]
