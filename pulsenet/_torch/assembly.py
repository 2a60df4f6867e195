"""Show the ranks' snapshots to the node as one file, which exists nowhere in full.

After a version that was exactly that file, the node gets the ranks' deltas from it. Whatever it
cannot make of those, it pulls through a socket, and the first rank puts each range together.
"""

import math
import mmap
import socket
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from pulsenet._checkpoint.socket_file import RANGE_BYTES, answer_pulls
from pulsenet._errors import UsageError
from pulsenet._format.changeset import Changeset
from pulsenet._format.delta import MAGIC
from pulsenet._torch.boxes import Box
from pulsenet._torch.names import DTYPES
from pulsenet._torch.ranks import Ranks
from pulsenet._torch.shard_map import ShardMap, Share
from pulsenet._torch.snapshot import Block, MemoryFile, Snapshot

_LARGEST_SHARE = 1 / 4  # Of the file. The first rank and the node each hold a whole changeset.

T = TypeVar("T")
OpenFile = Callable[[], AbstractContextManager[int]]  # Each node that reads it needs its own.


class Assembly:
    """Every rank makes one for its snapshot, and makes each call."""

    def __init__(self, ranks: Ranks, snapshot: Snapshot) -> None:
        self._ranks, self._snapshot = ranks, snapshot
        self._file: _File | None = None
        sizes = ranks.on_each(lambda: len(snapshot.memory))
        # If not, the node reads the first rank's snapshot where it lies, and nothing crosses.
        self.is_spread = sizes != [_file_size(snapshot)] + [len(snapshot.prefix)] * len(sizes[1:])
        if self.is_spread:
            spare = ranks.on_first(partial(self._join, ranks.gather(snapshot.parts)))
            self._word = math.gcd(*ranks.on_each(partial(self._survey, spare[ranks.rank])))

    def lend(self, base: bytes | None, use: Callable[[OpenFile, MemoryFile | None], T]) -> T:
        """The outcome of `use`, which the first rank calls with the file and its changeset."""
        ranks, snapshot = self._ranks, self._snapshot
        if not self.is_spread:
            return ranks.on_first(lambda: use(lambda: nullcontext(snapshot.file.descriptor), None))
        changeset = self._gather_changeset(base)

        def lead() -> T:
            try:
                assert self._file
                return use(partial(_as_socket, self._file), changeset)
            finally:
                for rank in range(1, ranks.count):
                    ranks.send(_span(0, 0), rank)

        if not ranks.is_first:
            _supply(ranks, snapshot)
        return ranks.on_first(lead)

    def _join(self, parts: list[list[Block]]) -> list[set[int]]:
        self._file = _File(self._ranks, self._snapshot, parts)
        return self._file.spare

    def _survey(self, spare: set[int]) -> int:
        self._map = ShardMap(self._snapshot, spare)
        return self._map.word

    def _gather_changeset(self, base: bytes | None) -> MemoryFile | None:
        """The changeset on the first rank, if all have a share from the same base."""
        ranks, account, own = self._ranks, self._snapshot.copier.account, list[Share]()

        def make() -> tuple[bytes | None, int]:
            if not (base and account):
                return None, 0
            own.append(self._map.share(account, self._word))
            return base, len(own[0].deltas)

        bases, sizes = zip(*ranks.on_each(make), strict=True)
        most = _LARGEST_SHARE * _file_size(self._snapshot)
        if not base or {*bases} != {base} or sum(sizes) > most:
            return None
        tables, made = ranks.gather(own[0]._replace(deltas=bytearray())), list[MemoryFile]()
        ranks.on_first(lambda: made.append(_changeset(base, self._word, tables, sum(sizes))))
        deltas = torch.from_numpy(np.frombuffer(own[0].deltas, np.uint8))
        if not ranks.is_first:
            if len(deltas):
                ranks.send(deltas, 0)
            return None
        memory = torch.frombuffer(mmap.mmap(made[0].descriptor, 0), dtype=torch.uint8)
        _, first, *others = memory.split_with_sizes([len(memory) - sum(sizes), *sizes])
        first.copy_(deltas)
        for rank, place in enumerate(others, 1):
            if len(place):
                ranks.receive(place, rank)
        return made[0]


def _changeset(base: bytes, word: int, shares: list[Share], room: int) -> MemoryFile:
    """A file that starts with the shares' tables as one, and has room for their deltas."""
    checksums = np.sum([share.checksums for share in shares], axis=0)
    replaced = np.logical_or.reduce([share.replaced for share in shares])
    start = Changeset(base, word, checksums, replaced).encode() + MAGIC
    return MemoryFile(start, len(start) + room)


def _file_size(snapshot: Snapshot) -> int:
    return len(snapshot.prefix) + sum(entry.size for entry in snapshot.entries)


def _span(start: int, stop: int) -> torch.Tensor:
    return torch.tensor([start, stop], device="cpu")


def _supply(ranks: Ranks, snapshot: Snapshot) -> None:
    while True:
        start, stop = ranks.receive(_span(0, 0), 0).tolist()
        if start == stop:
            return
        ranks.send(snapshot.memory[start:stop], 0)


@contextmanager
def _as_socket(file: "_File") -> Iterator[int]:
    ours, theirs = socket.socketpair()

    def answer() -> None:
        try:
            answer_pulls(ours, file.size, file.read)
        finally:
            ours.shutdown(socket.SHUT_RDWR)

    with ours, theirs, ThreadPoolExecutor(1, "pulsenet-assembly") as pool:
        answering = pool.submit(answer)
        try:
            yield theirs.fileno()
        finally:
            with suppress(OSError):
                theirs.shutdown(socket.SHUT_RDWR)
            answering.result()  # Its failure is the cause of the node's.


class _File:
    def __init__(self, ranks: Ranks, snapshot: Snapshot, parts: list[list[Block]]) -> None:
        self._ranks, self._snapshot, self.size = ranks, snapshot, _file_size(snapshot)
        self._starts = [len(snapshot.prefix) + entry.offset for entry in snapshot.entries]
        self._holders: list[dict[Box, tuple[int, int]]] = [{} for _ in snapshot.entries]
        self.spare = [set[int]() for _ in parts]  # The offsets of parts that another rank gives.
        for rank, own in enumerate(parts):
            for part in own:
                if self._holders[part.entry].setdefault(part.box, (rank, part.offset))[0] != rank:
                    self.spare[rank].add(part.offset)
        for entry, holders in zip(snapshot.entries, self._holders, strict=True):
            if sum(box.volume for box in holders) != entry.weights:
                raise UsageError(
                    f"The ranks' shards of {entry.name!r} do not add up to it, so nothing is "
                    "published. Shard it in the same way on every rank."
                )
        self._inbox = torch.empty(RANGE_BYTES, dtype=torch.uint8, device="cpu")

    def read(self, offset: int, buffer: memoryview) -> None:
        prefix = self._snapshot.prefix[offset : offset + len(buffer)]
        buffer[: len(prefix)] = prefix
        for rank, moves in self._moves(offset, offset + len(buffer)).items():
            # A rank's parts are in the file's order, so what it has of a range is in one piece.
            start, stop = moves[0][1], moves[-1][1] + moves[-1][2]
            data = self._fetch(rank, start, stop).numpy().data
            for to, at, size in moves:
                buffer[to - offset : to - offset + size] = data[at - start : at - start + size]

    def _moves(self, start: int, stop: int) -> dict[int, list[tuple[int, int, int]]]:
        """The copies that fill a range, by rank: offset in the file, offset in memory, and size."""
        moves = defaultdict(list)
        first = max(bisect_right(self._starts, start) - 1, 0)
        for number in range(first, bisect_right(self._starts, stop - 1)):
            begin = self._starts[number]
            width = DTYPES[self._snapshot.entries[number].dtype].itemsize
            for box, (rank, offset) in self._holders[number].items():
                in_bytes = Box((*box.whole, width), (*box.corner, 0), (*box.shape, width))
                for to, at, size in in_bytes.runs(start - begin, stop - begin):
                    moves[rank].append((begin + to, offset + at, size))
        return moves

    def _fetch(self, rank: int, start: int, stop: int) -> torch.Tensor:
        if rank == 0:
            return self._snapshot.memory[start:stop]
        self._ranks.send(_span(start, stop), rank)
        return self._ranks.receive(self._inbox[: stop - start], rank)
