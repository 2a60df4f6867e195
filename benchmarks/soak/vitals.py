"""What a node has come to use, and what its log says, seen from outside."""

import re
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pulsenet
from nodes import Host


class Vitals(NamedTuple):
    resident_bytes: int
    descriptors: int
    threads: int
    disk_bytes: int


def vitals(host: Host) -> Vitals:
    process = Path(f"/proc/{host.process.pid}")
    status = dict(re.findall(r"(\w+):\s*(\d+)", (process / "status").read_text()))
    return Vitals(
        resident_bytes=1024 * int(status["VmRSS"]),
        descriptors=len(list((process / "fd").iterdir())),
        threads=int(status["Threads"]),
        disk_bytes=sum(512 * path.lstat().st_blocks for path in host.data_dir.rglob("*")),
    )


def startup_seconds(host: Host) -> float:
    """From the command until it hands out a version again."""

    def restart() -> float:
        host.kill()
        began = time.perf_counter()
        host.start()
        pulsenet.Subscriber(host.data_dir).wait(1, timeout=60)
        return time.perf_counter() - began

    return median(restart() for _ in range(3))


def reconnects(host: Host) -> int:
    names = re.findall(r"Linked to (.+)\.", host.log.read_text())
    return len(names) - len(set(names))
