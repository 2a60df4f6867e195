"""What every scenario starts from: the options, a network and a scratch folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from system.namespaces.network import Host, Network

Rows = list[tuple[str, ...]]
Tables = Iterator[tuple[str, Rows]]  # Each with its caption.


@dataclass(frozen=True)
class Options:
    trace: Path
    peers: int | None
    mbit: float | None
    patches: list[str]
    steps: int
    rivals: list[str]
    congestion: str
    settle: float
    folder: Path | None
    logs: Path | None


@contextmanager
def scratch(options: Options) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        yield Path(folder)


@contextmanager
def bench(options: Options) -> Iterator[tuple[Network, Path]]:
    with scratch(options) as folder, Network(options.congestion) as network:
        yield network, folder


def shape(hosts: list[Host], mbit: float) -> None:
    for link in {host.link for host in hosts}:
        link.shape(up=mbit * 1e6, down=mbit * 1e6)
