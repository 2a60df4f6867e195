"""A lock on a folder that holds between the hosts that share it, as on NFS or Lustre.

No kernel lock does. NFS keeps a directory's `flock` on the client, and a file's too under `nolock`
or `local_lock`, as Lustre does under `localflock`. And NFSv3 keeps a dead host's locks until that
host is back. So the holder keeps touching a mark, and a mark that stays still is a dead host's.
"""

import errno
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

from pulsenet._os import files

log = logging.getLogger("pulsenet.store")

LOCK = ".host"  # A folder with one empty file, the mark, named `BOOT+DEVICE+RUN+HOST`.
TOUCH_SECONDS = 1.0
MISSED_TOUCHES = 15

_RUN = secrets.token_hex(8)
_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES
_dead: set[str] = set()  # Runs, so that a node's two folders cost one wait.


@cache
def boot_id() -> str:
    """An id of the running kernel. It changes after anything that can lose unsynced writes."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return secrets.token_hex(16)


def other_host(folder: Path) -> str | None:
    """The host whose mark is in a folder, alive or dead, unless it is this one."""
    with suppress(OSError):
        hosts = (_host_of(m) for m in _marks(folder) if not m.name.startswith(boot_id()))
        return next((host for host in hosts if host != _own_host()), None)  # It may have rebooted.
    return None


def live_host(folder: Path) -> str | None:
    """The host that is touching its mark, if one is. The caller holds the folder's `flock`."""
    for mark in _marks(folder):
        if not mark.name.startswith(_flock_scope(folder)) and _is_alive(mark):
            return _host_of(mark)
    return None


@contextmanager
def holding(folder: Path) -> Iterator[str | None]:
    """Have a folder to this host, or yield the host that has it. The caller holds its `flock`."""
    mark = folder / LOCK / f"{_flock_scope(folder)}{_RUN}+{_own_host()}"
    while not _place(mark):
        seen = _marks(folder)
        if holder := live_host(folder):
            yield holder
            return
        for dead in seen:  # Each by its name, so the mark of a quicker host stays.
            dead.unlink(missing_ok=True)
    done = threading.Event()
    keeper = threading.Thread(target=_keep, args=(mark, done), name="host-lock", daemon=True)
    keeper.start()
    try:
        yield None
    finally:
        done.set()
        keeper.join()
        with suppress(OSError):
            mark.unlink()
            mark.parent.rmdir()


def _flock_scope(folder: Path) -> str:
    """How the marks begin of holders that this process's `flock` would have met."""
    return f"{boot_id()}+{folder.stat().st_dev}+"


def _marks(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return list((folder / LOCK).iterdir())
    return []


def _own_host() -> str:
    return quote(socket.gethostname(), errors="replace")[:150]


def _host_of(mark: Path) -> str:
    return quote(mark.name.rpartition("+")[2], safe="%", errors="replace")


def _place(mark: Path) -> bool:
    """Make the mark unless there is one. A rename replaces only an empty folder, on NFS too."""
    draft = mark.parent.with_name(f"{LOCK}-{_RUN}")
    try:
        draft.mkdir(files.FOLDER_MODE, exist_ok=True)
        (draft / mark.name).touch(files.FILE_MODE)
        draft.rename(mark.parent)
    except OSError as error:
        with suppress(OSError):
            (draft / mark.name).unlink(missing_ok=True)
            draft.rmdir()
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, *_UNWRITABLE):
            raise
        # A node must start on a full disk, to make room there. It then leaves its mark later.
        return error.errno in _UNWRITABLE and not _marks(draft.parent)
    return True


def _is_alive(mark: Path) -> bool:
    """Whether a mark is touched. No clocks are compared, and a stalled server uses up no turns."""
    run, _, _ = mark.name.split("+", 2)[-1].partition("+")
    if run in _dead:
        return False
    try:
        first = _touched(mark)
        for turn in range(MISSED_TOUCHES):
            if turn == 2:
                log.info("Waiting to see whether %s still runs a node here.", _host_of(mark))
            time.sleep(TOUCH_SECONDS)
            if _touched(mark) != first:
                return True
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
    _dead.add(run)
    return False


def _touched(mark: Path) -> int:
    with files.opened(mark) as descriptor:  # An open makes NFS ask the server, and not its cache.
        return os.fstat(descriptor).st_mtime_ns


def _keep(mark: Path, done: threading.Event) -> None:
    """Touch the mark. If another host has taken the folder, exit without touching anything."""
    last, was_there = time.time(), os.path.lexists(mark)
    while not done.wait(TOUCH_SECONDS):
        before, last = last, time.time()
        with suppress(OSError):
            try:
                os.utime(mark)
            except FileNotFoundError:
                # Unless this process has stalled, the folder was only emptied or full.
                has_stalled = time.time() - before > MISSED_TOUCHES * TOUCH_SECONDS / 2
                is_taken, was_there = was_there and has_stalled, False
                if is_taken or not _place(mark):
                    log.critical(
                        "Another host has taken %s, so this node stops. "
                        "Give each host its own --data-dir and --weights-dir.",
                        mark.parent.parent,
                    )
                    os._exit(1)
                was_there = os.path.lexists(mark)
