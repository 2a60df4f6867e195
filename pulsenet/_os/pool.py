"""Run a function over segments on several cores, in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from pulsenet._format import limits
from pulsenet._os import cgroups, files, forks

_WORKER_BYTES = 64_000_000  # The most that a thread's buffers, results and mapped pages take.
# One for each core, as long as they fit in a quarter of the memory.
WORKERS = max(min(cgroups.cores(), cgroups.memory_bytes() // 4 // _WORKER_BYTES), 1)
RANK_WORKERS = min(
    WORKERS, 8
)  # In a trainer or an engine, of which a host may have one for each GPU.
_FILES_KEPT = 8  # Open in each thread.
_SMALL_BYTES = 64 << 10  # With less work a call, threads lose more over the GIL than they gain.

OnProgress = Callable[[int, int], None]  # Bytes done and in all. It may raise, to stop the work.
Watch = Callable[[str], OnProgress]  # Given the name of an activity.
T = TypeVar("T")
S = TypeVar("S", bound="_Sized")


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


def unwatched(done: int, total: int) -> None:
    """The `OnProgress` of work that nobody follows."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[int, memoryview] = {}
        self.kept: dict[tuple[str, int], int] | None = None  # Descriptors, during a batch.


_per_thread = _PerThread()
_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(WORKERS, "pulsenet")


_start_pool()
os.register_at_fork(after_in_child=_start_pool)  # A child has none of its parent's threads.


def scratch(size: int, slot: int = 0) -> memoryview:
    """This thread's buffer for one segment, valid until it next asks for the same slot."""
    if slot not in _per_thread.buffers:
        _per_thread.buffers[slot] = memoryview(bytearray(limits.SEGMENT_BYTES))
    return _per_thread.buffers[slot][:size]


def on_file(
    path: str,
    flags: int,
    work: Callable[[int, int, memoryview], T],
    offset: int,
    buffer: memoryview,
) -> T:
    """Call `work` with a descriptor. Inside `for_each`, neighbouring segments share one."""
    if (kept := _per_thread.kept) is None:
        with files.opened(path, flags) as descriptor:
            return work(descriptor, offset, buffer)
    if (path, flags) not in kept:
        if len(kept) >= _FILES_KEPT:
            _close(kept)
        kept[path, flags] = forks.withhold(lambda: os.open(path, flags))
    return work(kept[path, flags], offset, buffer)


def for_each(
    segments: Sequence[S],
    work: Callable[[S], T],
    on_progress: OnProgress,
    take: Callable[[T], object] = lambda _: None,
    around: Callable[[list[S]], AbstractContextManager[object]] = nullcontext,
    is_rank: bool = False,
) -> None:
    """Call `work` in threads, and `take` here with each result in order.

    A thread works through a batch of neighbouring segments, inside the context `around` it.
    However it ends, no call is still running afterwards. A rank takes fewer threads than a node.
    """
    done, total = 0, sum(segment.size for segment in segments)
    running: deque[tuple[int, Future[list[T]]]] = deque()

    alone = threading.Lock()

    def run(size: int, batch: list[S]) -> list[T]:
        kept = _per_thread.kept = {}
        try:
            with alone if size < len(batch) * _SMALL_BYTES else nullcontext(), around(batch):
                return [work(segment) for segment in batch]
        finally:
            _per_thread.kept = None
            _close(kept)

    def finish_oldest() -> None:
        nonlocal done
        size, future = running[0]
        for result in future.result():
            take(result)
        running.popleft()
        done += size
        on_progress(done, total)

    try:
        for size, batch in _batches(segments):
            running.append((size, _pool.submit(run, size, batch)))
            if len(running) > (RANK_WORKERS if is_rank else WORKERS) + 2:
                finish_oldest()
        while running:
            finish_oldest()
    finally:
        wait([future for _, future in running if not future.cancel()])


def _close(kept: dict[tuple[str, int], int]) -> None:
    while kept:
        forks.close(kept.popitem()[1])


def _batches(segments: Sequence[S]) -> Iterator[tuple[int, list[S]]]:
    """Group small segments, which would cost more to hand to a thread than to process."""
    size, batch = 0, list[S]()
    for segment in segments:
        if size + segment.size > limits.SEGMENT_BYTES:
            yield size, batch
            size, batch = 0, []
        size += segment.size
        batch.append(segment)
    if batch:
        yield size, batch
