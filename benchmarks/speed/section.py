"""What a section is given, and what it yields."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MAIN_TRACE = "3e-6"

Row = dict[str, str]  # Cells by heading.


class Options(NamedTuple):
    traces: Path
    scale: float
    steps: int
    places: tuple[str, ...]
    largest: float
    disk: Path
    tmpfs: Path

    @property
    def trace(self) -> Path:
        return self.traces / MAIN_TRACE

    @property
    def all_traces(self) -> list[Path]:
        return sorted({file.parent for file in self.traces.glob("*/*.npz")})


class Table(NamedTuple):
    caption: str
    rows: list[Row]


class Plot(NamedTuple):
    file: str
    svg: str


Results = Iterator[Table | Plot]


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pulsenet-speed-", dir=parent) as folder:
        yield Path(folder)


def size(count: float) -> str:
    return f"{count / 1e9:.3g} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"
