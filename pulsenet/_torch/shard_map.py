"""Where a rank's snapshot lies in the whole file, and so what its changes are to the node."""

from collections.abc import Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsenet._format import changeset, limits
from pulsenet._format.delta import Delta
from pulsenet._os.pool import RANK_WORKERS
from pulsenet._torch.copier import Account, Changes
from pulsenet._torch.names import DTYPES
from pulsenet._torch.snapshot import Snapshot

_PIECE_BYTES = 1 << 20  # Summed at a time, in cache.


class Share(NamedTuple):
    """One rank's part of a changeset."""

    checksums: NDArray[np.uint64]
    replaced: NDArray[np.bool_]
    deltas: bytearray


class ShardMap:
    """The snapshot in runs, each of which is a stretch of one segment. Offsets are in bytes."""

    def __init__(self, snapshot: Snapshot, spare: Set[int]) -> None:
        """`spare` has the offsets of the parts that are left to another rank."""
        self._memory = snapshot.memory.numpy()
        self._segments = [
            (entry, offset)
            for entry in snapshot.entries
            for offset in range(0, entry.size, limits.SEGMENT_BYTES)
        ]
        firsts = np.array([entry.offset + offset for entry, offset in self._segments], np.int64)
        here, there = _runs(snapshot)
        lengths = np.diff(here, append=len(self._memory))
        # Cut the runs wherever a segment or a piece starts.
        run = there.searchsorted(firsts, "right") - 1
        run, into = run[run >= 0], firsts[run >= 0] - there[run[run >= 0]]
        self._pieces = np.arange(len(snapshot.prefix), len(self._memory), _PIECE_BYTES)
        cuts = here, (here[run] + into)[into < lengths[run]], self._pieces
        self._starts = np.unique(np.concatenate(cuts))
        run = here.searchsorted(self._starts, "right") - 1
        in_file = there[run] + self._starts - here[run]
        self._numbers = firsts.searchsorted(in_file, "right") - 1  # Of each run's segment,
        self._offsets = in_file - firsts[self._numbers]  # and its place in that.
        offsets = np.array([part.offset for part in snapshot.parts], np.int64)
        self._is_own = ~np.isin(offsets[offsets.searchsorted(self._starts, "right") - 1], [*spare])
        # The widest word for a checksum that none of this rank's runs would split.
        self.word = int(np.gcd.reduce(np.concatenate([[4], lengths, self._offsets])))

    def share(self, account: Account, word: int) -> Share:
        """The step's deltas, and checksums that are made from the snapshot without them."""
        checksums = np.zeros(len(self._segments), np.uint64)
        replaced = np.zeros(len(self._segments), np.bool_)
        for start, stop in account.replaced:
            replaced[self._numbers[self._runs_between(start, stop)]] = True
        with ThreadPoolExecutor(RANK_WORKERS, "pulsenet-deltas") as pool:
            for numbers, sums in pool.map(lambda at: self._sums(at, word), self._pieces.tolist()):
                np.add.at(checksums, numbers, sums)
            deltas = bytearray().join(pool.map(self._encode, account.changes))
        return Share(checksums, replaced, deltas)

    def _runs_between(self, start: int, stop: int) -> slice:
        first, last = self._starts.searchsorted([start, stop - 1], "right")
        return slice(first - 1, last)

    def _sums(self, start: int, word: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        words = self._memory[start : start + _PIECE_BYTES].view(f"<u{word}")
        runs = self._runs_between(start, start + _PIECE_BYTES)
        firsts = (self._starts[runs] - start) // word
        sums = np.add.reduceat(words * changeset.powers(word)[: len(words)], firsts)
        sums *= self._is_own[runs]
        return self._numbers[runs], sums * changeset.shift(self._offsets[runs] // word - firsts)

    def _encode(self, changes: Changes) -> bytes:
        return b"".join(map(Delta.encode, self._deltas(changes)))

    def _deltas(self, changes: Changes) -> Iterator[Delta]:
        width = changes.new.itemsize
        offsets = changes.indices * width
        runs = self._starts.searchsorted(offsets, "right") - 1
        if not (is_own := self._is_own[runs]).all():
            changes = Changes(*(each[is_own] for each in changes))
            offsets, runs = offsets[is_own], runs[is_own]
        indices = ((offsets - self._starts[runs] + self._offsets[runs]) // width).astype("<u4")
        numbers = self._numbers[runs]
        old, new = changes.old.view(f"<u{width}"), changes.new.view(f"<u{width}")
        for a, b in pairwise(np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()):
            entry, offset = self._segments[numbers[a]]
            yield Delta(entry.name, offset // width, indices[a:b], old[a:b], new[a:b])


def _runs(snapshot: Snapshot) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each contiguous run of the parts starts, in the snapshot and in the file's data."""
    here, there = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for part in snapshot.parts:
        entry = snapshot.entries[part.entry]
        (starts, length), width = part.box.run_starts(), DTYPES[entry.dtype].itemsize
        here.append(part.offset + np.arange(len(starts)) * length * width)
        there.append(entry.offset + starts * width)
    return np.concatenate(here), np.concatenate(there)
