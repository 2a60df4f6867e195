"""How the node's tasks wake each other, and hand blocking work to threads."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Progress
from pulsenet._os import files
from pulsenet._os.pool import OnProgress

T = TypeVar("T")


class Changes:
    """A wake-up signal. It carries no data, so bursts merge and `notify` never blocks."""

    def __init__(self) -> None:
        # Take this before looking at the state, and wait on it afterwards, to miss nothing.
        self.upcoming = trio.Event()
        self._branches: list[Changes] = []

    def branch(self) -> "Changes":
        """A signal for frequent changes that few care about. This one wakes it too."""
        self._branches.append(Changes())
        return self._branches[-1]

    def notify(self) -> None:
        self.upcoming.set()
        self.upcoming = trio.Event()
        for branch in self._branches:
            branch.notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.upcoming.wait()


class Backoff:
    """Pauses that double, up to a limit. `jitter` is the share that may be cut from each."""

    def __init__(self, first: float, longest: float, jitter: float = 0) -> None:
        self._first, self._longest, self._jitter = first, longest, jitter
        self.reset()

    @property
    def is_due(self) -> bool:
        return trio.current_time() >= self._due

    def reset(self) -> None:
        self._pause, self._due = self._first, -math.inf

    def next_pause(self, at_most: float | None = None) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, self._longest)
        pause = min(pause, at_most or pause) * (1 - self._jitter * random.random())
        self._due = trio.current_time() + pause
        return pause


class Activity:
    """The long work under way, for `status` and progress bars."""

    def __init__(self) -> None:
        self.progress: Progress | None = None
        self._first = 0.0, 0  # When the work first reported, and what was done by then.

    @property
    def seconds_left(self) -> float | None:
        """The time that is left at the mean rate so far, not counting an earlier run's work."""
        progress, (began, done_before) = self.progress, self._first
        if not progress or progress.done <= done_before:
            return None
        remaining = max(progress.total - progress.done, 0)
        return remaining * (trio.current_time() - began) / (progress.done - done_before)

    @contextmanager
    def showing(self, name: str) -> Iterator[OnProgress]:
        now = trio.lowlevel.current_clock().current_time  # Which a thread may read too.

        def on_progress(done: int, total: int) -> None:
            if not self.progress or (self.progress.activity, self.progress.total) != (name, total):
                self._first = now(), done
            self.progress = Progress(name, done, total)

        try:
            yield on_progress
        finally:
            self.progress = None

    async def run(self, name: str, work: Callable[[OnProgress], T]) -> T:
        """Run `work` in a thread. A cancellation stops it at its next report of progress."""
        with self.showing(name) as show:

            def on_progress(done: int, total: int) -> None:
                trio.from_thread.check_cancelled()
                show(done, total)

            return await trio.to_thread.run_sync(work, on_progress)


@contextmanager
def explained() -> Iterator[None]:
    """Raise an expected failure as one `PulsenetError`, however many nurseries have wrapped it."""
    with files.explained():
        try:
            yield
        except BaseExceptionGroup as group:
            if group.split((PulsenetError, OSError))[1]:
                raise
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
