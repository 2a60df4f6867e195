"""Time a transfer, and count what it cost the links and the CPUs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

from system.namespaces.link import Link
from system.namespaces.network import Host

SAMPLE_SECONDS = 0.02


@dataclass
class Reading:
    seconds: float = 0
    busy_cores: float = 0
    uploaded: int = 0  # By the source, in whole frames.
    downloaded: list[int] = field(default_factory=list)  # Over each of the peers' links.
    sent: int | None = None  # By the source's own account.


@contextmanager
def metered(source: Host, peers: list[Host]) -> Iterator[Reading]:
    """The reading is filled in at the end."""
    links = dict.fromkeys(peer.link for peer in peers)
    reading, up, down = Reading(), source.link.bytes_up(), [link.bytes_down() for link in links]
    busy, began = _busy_seconds(), time.perf_counter()
    yield reading
    reading.seconds = time.perf_counter() - began
    reading.busy_cores = (_busy_seconds() - busy) / reading.seconds
    reading.uploaded = source.link.bytes_up() - up
    reading.downloaded = [link.bytes_down() - then for link, then in zip(links, down, strict=True)]


def median(readings: list[Reading]) -> Reading:
    return sorted(readings, key=lambda reading: reading.seconds)[len(readings) // 2]


def cruising(link: Link, download: Callable[[], Reading]) -> tuple[Reading, float]:
    """Also give the bits a second that came down `link`, from 10% of the bytes to 90%."""
    samples, done, start = list[tuple[float, int]](), Event(), link.bytes_down()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append((time.perf_counter(), link.bytes_down() - start))

    sampler = Thread(target=sample)
    sampler.start()
    try:
        reading = download()
    finally:
        done.set()
        sampler.join()
    (began, first), (ended, last) = (
        next(each for each in samples if each[1] >= share * samples[-1][1]) for share in (0.1, 0.9)
    )
    return reading, 8 * (last - first) / (ended - began)


def _busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / 100
