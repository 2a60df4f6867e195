"""Make all that a node can observe depend on a seed alone: chance and clocks."""

import gc
import random
from contextlib import contextmanager
from functools import cache
from unittest import mock

import nacl.bindings
import trio
from trio.testing import MockClock

from system.node.cluster import timeless


class Clock:
    """Trio's clock, which skips idle time, and a wall clock that can be set."""

    def __init__(self):
        self.steady, self.offset = MockClock(autojump_threshold=0), 1_800_000_000

    def wall(self):
        return self.steady.current_time() + self.offset


@contextmanager
def _uncollected():
    """Collection is slow, and its finalizers would run at times that no seed decides."""
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        gc.enable()


def _remembered(owner, name):
    """For speed alone: every node checks the same signatures."""
    return mock.patch.object(owner, name, cache(getattr(owner, name)))


@contextmanager
def determined(seed):
    clock = Clock()
    random.seed(f"nodes {seed}")
    trio._core._run._r.seed(f"tasks {seed}")
    with (
        timeless(),
        _uncollected(),
        _remembered(nacl.bindings, "crypto_sign_open"),
        _remembered(nacl.bindings, "crypto_sign_seed_keypair"),
        mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch("pulsenet._os.lease.holders", lambda folder: ["a reader"]),  # Not its pid.
        mock.patch("secrets.token_bytes", random.Random(f"secrets {seed}").randbytes),
        mock.patch("time.monotonic", clock.steady.current_time),
        mock.patch("time.time", clock.wall),
        mock.patch("time.time_ns", lambda: int(clock.wall() * 1e9)),
    ):
        yield clock
