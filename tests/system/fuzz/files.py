"""Real files for the parsers that read one, kept in memory for speed."""

import os
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def file_of(data):
    with os.fdopen(os.memfd_create("fuzz"), "wb", buffering=0) as file:
        file.write(data)
        yield Path(f"/proc/self/fd/{file.fileno()}")
