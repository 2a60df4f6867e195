"""The cores and the memory that this process may use. A container shows all of its host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    quotas = *_values("", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (math.ceil(quota / period) for quota, period in quotas)
    return min([len(os.sched_getaffinity(0)), *shares])


def memory_bytes() -> int:
    limits = *_values("", "memory.max"), *_values("memory", "memory.limit_in_bytes")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])


def _values(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group above this process that sets a limit there.

    The `controller` is empty for cgroup v2. A container may have its own group as the root.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="replace").splitlines():
            _, controllers, own = line.split(":", 2)
            for group in (Path(own), *Path(own).parents):
                folder = _ROOT / controller / group.relative_to("/")
                if controller in controllers.split(","):
                    yield from _limit(folder, names)


def _limit(folder: Path, names: tuple[str, ...]) -> Iterator[list[int]]:
    with suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        if min(numbers) > 0:
            yield numbers
