"""Threads, of which only one runs at a time, in an order that the seed chooses.

A job starts late and its caller resumes later still, while other tasks and jobs go on. Some jobs
also give way in their middle, around calls to the file system. Those need a stack of their own, so
they run in real threads, which pass a baton.
"""

import _thread
import os
import random
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import trio

from pulsenet._checkpoint.draft import Draft
from pulsenet._os import pool

_DELAYS = (0, 0.02, 1.5), (70, 29.5, 0.5)  # The longest of each kind in seconds, and its weight.
_PLACES_TO_GIVE_WAY = {
    os: ["open", "pwrite", "rename", "replace", "scandir", "unlink"],
    Path: ["iterdir", "stat"],
    Draft: ["place"],
}


class _Here(threading.local):
    def __init__(self):
        self.job, self.futures = None, []


_here = _Here()
_idle_workers = []  # They are kept, since each has large buffers.
os.register_at_fork(after_in_child=_idle_workers.clear)


class Threads:
    def __init__(self, seed):
        self.chance = chance = random.Random(f"threads {seed}")
        self.longest_lag = 0  # In seconds, while disks are slow.
        # A race may need a calm node as well as a rough one, so each schedule has its own mix.
        self._share_late = chance.choice([0.02, 0.1, 0.4])
        self._share_interrupted = chance.choice([0.05, 0.2, 0.5])
        self._batches = chance.choice([pool._batches, _one_to_a_batch])

    @contextmanager
    def running(self, check):
        """A node changes its folders only in jobs, so `check` sees each state that a task can."""
        with ExitStack() as stack:
            for owner, name, value in (
                (trio.to_thread, "run_sync", partial(self._run_sync, check)),
                (trio.from_thread, "check_cancelled", lambda: _here.job.check_cancelled()),
                (threading, "Lock", _new_lock),
                (pool, "_pool", _Pool(self.chance)),
                (pool, "_batches", self._batches),
                (pool, "WORKERS", 2),
                *(
                    (owner, name, _giving_way(getattr(owner, name)))
                    for owner, names in _PLACES_TO_GIVE_WAY.items()
                    for name in names
                ),
            ):
                stack.enter_context(mock.patch.object(owner, name, value))
            yield

    async def _run_sync(self, check, work, *arguments, limiter=None):
        """As trio's: once a job has its thread, only `check_cancelled` can cut it short."""
        if limiter:
            async with limiter:
                return await self._run_sync(check, work, *arguments)
        await trio.lowlevel.checkpoint_if_cancelled()
        is_interrupted = self.chance.random() < self._share_interrupted
        job = _Job(partial(work, *arguments), self.chance if is_interrupted else None)
        await self._let_others_run(fewest_turns=0)
        while not job.is_done:
            await job.note_cancellation()
            job.advance()
            check()
            await self._let_others_run(fewest_turns=1)
        return job.result()

    async def _let_others_run(self, fewest_turns):
        """For a few turns of the scheduler, or for so long that all else comes to rest."""
        chance, turns, seconds = self.chance, fewest_turns, self.longest_lag / 2
        if not seconds and chance.random() < self._share_late:
            turns, seconds = chance.randint(1, 8), chance.choices(*_DELAYS)[0]
        if seconds:
            with trio.CancelScope(shield=True):
                await trio.sleep(chance.uniform(0, seconds))
        else:
            for _ in range(turns):
                await trio.lowlevel.cancel_shielded_checkpoint()


class _Job:
    def __init__(self, work, chance):
        """Without a `chance`, it runs in one piece."""
        self._work, self._chance, self._worker = work, chance, None
        self._value = self._error = self._cancelled = None
        self.is_done = self.is_running = False

    async def note_cancellation(self):
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled as cancelled:
            self._cancelled = cancelled

    def check_cancelled(self):
        self.may_give_way()
        if self._cancelled:
            raise self._cancelled

    def advance(self):
        """Run until it gives way or ends."""
        self.is_running = True
        if self._chance:
            self._worker = self._worker or _Worker.take(self._run)
            self._worker.resume()
        else:
            self._run()
        self.is_running = False

    def may_give_way(self):
        if self._worker:
            self._places_left -= 1
            if self._places_left < 0:
                self._worker.give_way()
                self._choose_place()

    def result(self):
        if self._error:
            raise self._error
        return self._value

    def _choose_place(self):
        """A job passes from two places to hundreds, and any of them may be the one that matters."""
        self._places_left = self._chance.randrange(self._chance.choice([4, 16, 64]))

    def _run(self):
        if self._chance:
            self._choose_place()
        _here.job = self
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        _here.job, self.is_done = None, True


class _Worker:
    """A real thread, which runs only while another waits in `resume`."""

    def __init__(self):
        self._go, self._back = _thread.allocate_lock(), _thread.allocate_lock()
        self._go.acquire()
        self._back.acquire()
        _thread.start_new_thread(self._serve, ())

    @classmethod
    def take(cls, work):
        worker = _idle_workers.pop() if _idle_workers else cls()
        worker._work = work
        return worker

    def resume(self):
        self._go.release()
        self._back.acquire()

    def give_way(self):
        self._back.release()
        self._go.acquire()

    def _serve(self):
        self._go.acquire()
        while True:
            self._work()
            self._work = None
            _idle_workers.append(self)
            self.give_way()


class _Lock:
    """Whoever finds it taken has the holder go on, until that lets go."""

    def __init__(self):
        self._holders = []

    def __enter__(self):
        while self._holders:
            holder = self._holders[0]
            assert holder and not holder.is_running, "a deadlock"
            holder.advance()
        self._holders.append(_here.job)

    def __exit__(self, *_):
        self._holders.clear()


class _Pool:
    """A job's futures run in any order, at some time before it needs their results."""

    def __init__(self, chance):
        self.chance = chance

    def submit(self, work, *arguments):
        _here.futures.append(future := _Future(self, partial(work, *arguments)))
        while _here.futures and self.chance.random() < 0.3:
            self.run_any()
        return future

    def run_any(self):
        future = _here.futures.pop(self.chance.randrange(len(_here.futures)))
        try:
            future.set_result(future.work())
        except Exception as error:
            future.set_exception(error)


class _Future(Future):
    def __init__(self, owner, work):
        super().__init__()
        self._owner, self.work = owner, work

    def result(self):
        while not self.done():
            self._owner.run_any()
        return super().result()

    def cancel(self):
        """It may be too late."""
        while not self.done() and self._owner.chance.random() < 0.5:
            self._owner.run_any()
        if not self.done():
            _here.futures.remove(self)
        return super().cancel()


def _one_to_a_batch(segments):
    """As with a large model. This one would otherwise be a single batch."""
    return ((segment.size, [segment]) for segment in segments)


def _new_lock():
    is_the_nodes = sys._getframe(1).f_globals["__name__"].startswith("pulsenet")
    return _Lock() if is_the_nodes else _thread.allocate_lock()


def _giving_way(call):
    def wrapped(*arguments, **options):
        if not ((job := _here.job) and job._worker):
            return call(*arguments, **options)
        job.may_give_way()
        result = call(*arguments, **options)
        job.may_give_way()
        return result

    return wrapped
