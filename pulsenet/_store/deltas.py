"""The latest deltas, which a node keeps beside its copies while its host takes them.

They are a cache. A taker that finds none loads the whole version, and none outlasts a restart.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pulsenet._format import fingerprint, limits
from pulsenet._format.layout import Layout
from pulsenet._os import files
from pulsenet._patch.delta import DeltaFile, DeltaWriter

SUFFIX = ".delta"
_LARGEST_SHARE = 0.25  # Of the dense size. Past that, a whole load is hardly slower.
_VERSIONS = 16  # For which a taker is remembered after it last asked.
_TAKERS = 256


class _Taker(NamedTuple):
    states: Collection[bytes]  # It holds one of them, or is about to.
    kinds: Collection[str]  # Of the fingerprints that it checks.
    passes: int  # That the node had begun when it asked.


def most_bytes(layout: Layout) -> int:
    """The bound on one file, and on all that are kept together."""
    return max(round(_LARGEST_SHARE * layout.dense_bytes), limits.SEGMENT_BYTES)


def disk_use(folder: Path) -> int:
    return sum(map(files.disk_use, folder.glob(f".*{SUFFIX}")))


class Deltas:
    """The shelf of deltas. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._takers: dict[str, _Taker] = {}
        self._files: list[DeltaFile] = []  # Each starts where the one before ends.
        self._writers: list[DeltaWriter] = []
        self._passes = 0

    def want(self, taker: str, states: Collection[bytes], kinds: Collection[str] = ()) -> None:
        """Have the next versions yield deltas, and keep those that lead on from these states."""
        with self._lock:
            self._takers.pop(taker, None)
            self._takers[taker] = _Taker(states, {*kinds} & {*fingerprint.KINDS}, self._passes)
            if len(self._takers) > _TAKERS:
                del self._takers[next(iter(self._takers))]

    def between(self, base: bytes, target: bytes) -> list[DeltaFile] | None:
        """The files that lead from one state to another, if they are kept."""
        chain: list[DeltaFile] = []
        for file in reversed(self._files if base != target else []):
            if chain or file.target == target:
                chain.insert(0, file)
                if file.base == base:
                    return chain
        return [] if base == target else None

    def fingerprints(self, state: bytes) -> dict[str, bytes]:
        return next((each.fingerprints for each in self._files[::-1] if each.target == state), {})

    def note_pass(self, base: bytes) -> bool:
        """Note that a version is to be made from `base`, and return whether it has a taker."""
        with self._lock:
            self._passes += 1
            oldest = self._passes - _VERSIONS
            self._takers = {name: t for name, t in self._takers.items() if t.passes >= oldest}
            targets = [each.target for each in self._files]
            while targets and targets[-1] != base:  # Such as a version that was never signed.
                targets.pop()
            self._keep(self._needed(self._files[: len(targets)]))
            return bool(self._takers)

    @contextmanager
    def writing(
        self, folder: Path, base: bytes, layout: Layout, room: int, with_fingerprints: bool
    ) -> Iterator[DeltaWriter]:
        """A writer with its share of the room. What it has not finished is removed at the end."""
        with self._lock:
            room -= sum(each.room - each.size for each in self._writers if each.is_open)
            kinds = {k for t in self._takers.values() for k in t.kinds if with_fingerprints}
            path = files.hidden(folder, SUFFIX)
            writer = DeltaWriter(path, base, layout, min(room, most_bytes(layout)), kinds)
            self._writers.append(writer)
        try:
            yield writer
        finally:
            writer.abandon()
            with self._lock:
                self._writers.remove(writer)

    def add(self, writer: DeltaWriter, target: bytes) -> None:
        """Keep what a pass has written, now that it is known to give the state `target`."""
        if not (file := writer.finish(target)):
            return
        with self._lock:
            kept = [*self._files, file]
            kept = self._needed(kept) or [file]
            while len(kept) > _VERSIONS or not _go_together(kept):
                del kept[0]
            self._keep(kept)

    def clear(self) -> bool:
        """Remove them all, and return whether there were any."""
        with self._lock:
            had_any = bool(self._files)
            self._keep([])
        return had_any

    def _needed(self, chain: list[DeltaFile]) -> list[DeltaFile]:
        held = {state for taker in self._takers.values() for state in taker.states}
        return next((chain[at:] for at, file in enumerate(chain) if file.base in held), [])

    def _keep(self, kept: list[DeltaFile]) -> None:
        dropped = {each.path for each in self._files} - {each.path for each in kept}
        self._files = kept
        for path in sorted(dropped):
            with suppress(OSError):
                path.unlink()


def _go_together(chain: list[DeltaFile]) -> bool:
    """Whether they fit the bound, and number their segments alike."""
    layout = chain[-1].layout
    are_alike = all(each.layout is layout for each in chain)
    return are_alike and sum(each.size for each in chain) <= most_bytes(layout)
