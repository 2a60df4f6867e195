"""A stand-in for shared memory: each node's annex lies in its data folder."""

from contextlib import contextmanager
from unittest import mock

from pulsenet._store import memory

ANNEX = "annex"


@contextmanager
def annexes_in_data_folders(fits=lambda: True):
    with mock.patch.multiple(
        memory, annex_of=lambda weights: weights.parent / ANNEX, fits=lambda *_: fits()
    ):
        yield
