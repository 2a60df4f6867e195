"""Descriptors that a forked child does not get.

A `DataLoader` forks workers that live for hours. A lease, a connection to the node or an open file
in one of them would keep a version on disk for as long.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

D = TypeVar("D", int, int | None)

_PATIENCE_SECONDS = 5  # An open that hangs must not hang the program's fork too.
_POLL_SECONDS = 0.001

_gate = threading.RLock()  # The thread that forks has it.
_busy: set[int] = set()  # Threads that are opening or closing a descriptor.
_withheld: set[int] = set()


@contextmanager
def postponed() -> Iterator[None]:
    """Make a fork in another thread wait for the end of a short block."""
    thread = threading.get_ident()
    try:
        with _gate:
            _busy.add(thread)
        yield
    finally:
        _busy.discard(thread)


def withhold(opener: Callable[[], D]) -> D:
    """The descriptor that `opener` returns, if any. It must be closed by `close`."""
    with postponed():
        if (descriptor := opener()) is not None:
            _withheld.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with postponed():
        _withheld.discard(descriptor)
        os.close(descriptor)


def _before_fork() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _busy - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _in_child() -> None:
    """Put /dev/null in their place. The numbers stay taken, since their owners may close them."""
    _gate.release()
    _busy.clear()
    if _withheld:
        nothing = os.open(os.devnull, os.O_RDONLY)
        while _withheld:
            os.dup2(nothing, _withheld.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child)
