import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pulsenet._os import open_files
from pulsenet._os.mapping import map_file

SIZE = 1 << 20


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"a" * SIZE)
    return tmp_path / "file"


def resident_bytes(path):
    entry = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return 1024 * int(entry.partition("Rss:")[2].split()[0])


def test_what_is_written_stays_in_the_file_and_leaves_the_process(path):
    mapping = map_file(path, SIZE)
    with mapping.window(100_001, 200_000) as view:
        view[:] = b"b" * len(view)
        assert resident_bytes(path) >= len(view)
    assert (resident_bytes(path), mapping.has_faulted) == (0, False)
    assert path.read_bytes() == (b"a" * 100_001 + b"b" * 200_000).ljust(SIZE, b"a")


def test_a_closed_file_is_free_even_while_a_view_is_left(path):
    mapping = map_file(path, SIZE)
    with mapping.window(0, 1) as view:
        assert not open_files.is_unused(path)
    mapping.close()
    del mapping
    assert (str(path) in Path("/proc/self/maps").read_text(), view[0]) == (False, 0)


def test_a_hole_is_not_cached(path):
    os.truncate(path, 16 * SIZE)
    mapping = map_file(path, 16 * SIZE)
    assert (mapping.is_cached(1, SIZE - 1), mapping.is_cached(1, 8 * SIZE)) == (True, False)


def test_threads_survive_a_file_that_is_cut_short_under_them(path):
    def write(offset):
        with mapping.window(offset, SIZE // 4) as view:
            os.truncate(path, 0)
            view[:] = b"b" * len(view)

    mapping, other = map_file(path, SIZE), map_file(path, SIZE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, SIZE, SIZE // 4)))
    assert (mapping.has_faulted, other.has_faulted, path.stat().st_size) == (True, False, 0)


@pytest.mark.parametrize("cause", ["other[0]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_any_other_bus_error_still_ends_the_process(path, cause):
    code = f"""
import mmap, os, pathlib, resource, signal, sys
from pulsenet._os.mapping import map_file
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
other = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
with map_file(pathlib.Path(sys.argv[1]), 1).window(0, 1):
    os.truncate(sys.argv[1], 0)
    {cause}
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGBUS
