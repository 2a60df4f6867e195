"""Show the ranks' snapshots to the node as one file, which exists nowhere in full.

The node pulls ranges through a socket, and the first rank puts each together from the others.
"""

import socket
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

import torch

from pulsenet._checkpoint.socket_file import RANGE_BYTES, answer_pulls
from pulsenet._errors import UsageError
from pulsenet._torch.boxes import Box
from pulsenet._torch.names import DTYPES
from pulsenet._torch.ranks import Ranks
from pulsenet._torch.snapshot import Block, Snapshot

T = TypeVar("T")
OpenFile = Callable[[], AbstractContextManager[int]]  # Each node that reads it needs its own.


def lend(ranks: Ranks, snapshot: Snapshot, use: Callable[[OpenFile], T]) -> T:
    """The outcome of `use`, which the first rank calls with the file. Every rank must call this."""

    def whole() -> AbstractContextManager[int]:
        return nullcontext(snapshot.file.descriptor)

    if ranks.count == 1:
        return use(whole)
    parts = ranks.gather(snapshot.parts)

    def lead() -> T:
        try:
            if not any(parts[1:]) and _is_all(snapshot):
                return use(whole)
            return use(partial(_as_socket, _Assembly(ranks, snapshot, parts)))
        finally:
            for rank in range(1, ranks.count):
                ranks.send(_span(0, 0), rank)

    if not ranks.is_first:
        _supply(ranks, snapshot)
    return ranks.on_first(lead)


def _is_all(snapshot: Snapshot) -> bool:
    return len(snapshot.memory) == _file_size(snapshot)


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
def _as_socket(assembly: "_Assembly") -> Iterator[int]:
    ours, theirs = socket.socketpair()

    def answer() -> None:
        try:
            answer_pulls(ours, assembly.size, assembly.read)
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


class _Assembly:
    def __init__(self, ranks: Ranks, snapshot: Snapshot, parts: list[list[Block]]) -> None:
        self._ranks, self._snapshot, self.size = ranks, snapshot, _file_size(snapshot)
        self._starts = [len(snapshot.prefix) + entry.offset for entry in snapshot.entries]
        self._holders: list[dict[Box, tuple[int, int]]] = [{} for _ in snapshot.entries]
        for rank, own in enumerate(parts):
            for part in own:
                self._holders[part.entry].setdefault(part.box, (rank, part.offset))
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
