"""Exact reads and writes, and writes that survive a power cut."""

import errno
import os
import resource
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulsenet._errors import BadDataError, PulsenetError, UsageError


def given_path(text: str | os.PathLike[str]) -> Path:
    if text == "":
        raise UsageError("A path is empty. Check the variable that it came from.")
    return Path(text).expanduser()


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY, mode: int = 0o644) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_into(descriptor: int, offset: int, buffer: memoryview) -> None:
    """Copies rather than maps: a mapped file that is truncated kills its reader."""
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if not count:
            raise BadDataError("A file is shorter than it should be.")
        buffer, offset = buffer[count:], offset + count


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if len(data) == size:
        return data
    rest = bytearray(size - len(data))
    read_into(descriptor, offset + len(data), memoryview(rest))
    return data + rest


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def sync(path: Path) -> None:
    with opened(path) as descriptor:
        os.fsync(descriptor)


def commit(finished: Path, path: Path) -> None:
    """Give a finished file its name. After any crash the name means all of it, or what it did."""
    sync(finished)
    finished.replace(path)
    sync(path.parent)


def hidden(folder: Path, suffix: str = "") -> Path:
    """A new name in a folder, for work in progress."""
    return folder / f".pulsenet-{secrets.token_hex(8)}{suffix}"


@contextmanager
def temporary(folder: Path) -> Iterator[Path]:
    """A new name in a folder. A file that is still there at the end is removed."""
    path = hidden(folder, ".tmp")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    for path in folder.glob(".pulsenet-*.tmp"):
        path.unlink()


def write_file(path: Path, data: bytes, *, durable: bool = True, mode: int = 0o644) -> None:
    """Without `durable`, a power cut may leave it torn: only for what is checked when read."""
    with temporary(path.parent) as unfinished:
        with opened(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as descriptor:
            write_at(descriptor, 0, data)
        if durable:
            commit(unfinished, path)
        else:
            unfinished.replace(path)


def allow_many_open_files() -> None:
    """The usual soft limit of 1,024 is below the files that a checkpoint may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except PulsenetError:  # A timeout of ours is an `OSError` too.
        raise
    except OSError as error:
        raise explain(error) from error


def explain(error: OSError) -> PulsenetError:
    where = f": {error.filename}" if error.filename else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = "Free some space there." if is_full else "Check the path and its permissions."
    return PulsenetError(f"{error.strerror or error}{where}. {advice}")
