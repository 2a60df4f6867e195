"""A check on how much memory Python sets aside for a block."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
