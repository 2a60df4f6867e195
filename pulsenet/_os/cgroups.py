"""The cores and the memory that this process may use. A container shows all of its host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")
_USES = (  # In cgroup v2 and v1: the limit, and the kinds of memory that are not a cache.
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def cores() -> int:
    quotas = *_values("", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (math.ceil(quota / period) for quota, period in quotas)
    return min([len(os.sched_getaffinity(0)), *shares])


def memory_bytes() -> int:
    limits = *_values("", "memory.max"), *_values("memory", "memory.limit_in_bytes")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])


def available_bytes() -> int:
    """What this process could take, if the kernel gave up its caches."""
    left = [1024 * _counters(_MEMINFO)["MemAvailable:"]]
    for controller, name, kinds in _USES:
        for folder in _groups(controller):
            for (limit,) in _limit(folder, (name,)):
                used = _counters(folder / "memory.stat")
                left.append(limit - sum(used.get(kind, 0) for kind in kinds))
    return min(left)


def _values(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit there."""
    for folder in _groups(controller):
        yield from _limit(folder, names)


def _groups(controller: str) -> Iterator[Path]:
    """The folder of each group above this process.

    The `controller` is empty for cgroup v2. A container may have its own group as the root.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="replace").splitlines():
            _, controllers, own = line.split(":", 2)
            if controller in controllers.split(","):
                for group in (Path(own), *Path(own).parents):
                    yield _ROOT / controller / group.relative_to("/")


def _limit(folder: Path, names: tuple[str, ...]) -> Iterator[list[int]]:
    with suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        if min(numbers) > 0:
            yield numbers


def _counters(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {name: int(number) for name, number, *_ in rows}
