"""A request pipeline to one neighbour, with as many requests in flight as its link can carry.

More would arrive no sooner, and would hold pieces that another neighbour could have brought.
"""

import math
from collections import deque
from typing import NamedTuple

import trio

from pulsenet._errors import BadDataError
from pulsenet._format import messages
from pulsenet._format.bitsets import as_bytes, lowest
from pulsenet._format.wire import NOT_HELD, PIECE_NUMBER_BYTES, PIECES_PER_MESSAGE, GetUnsent
from pulsenet_daemon.mesh.neighbours import Neighbour
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, BreachError, LinkError, Stream
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.transfer.pieces import Transfer

_MOST_BYTES = 12 << 20  # Under way. Segments count at their plain size.
_MOST_REQUESTS = 256
_TRIPS_AHEAD, _SECONDS_AHEAD = 3, 0.1
# Under the lowest --max-upload, shared among all links, a reply is no slower than these.
_PATIENCE_SECONDS, _LEAST_BYTES_PER_SECOND = 15, 80
_REOPEN_SECONDS = 1
_AVERAGE_SECONDS = 2
_MEMORY_SECONDS = 60  # After which a slow neighbour gets another chance.


class _Request(NamedTuple):
    transfer: Transfer
    piece: int | None  # None if the neighbour is to choose.
    size: int
    time: float


class Meter:
    """A moving average of the rate of replies, while any is due."""

    def __init__(self) -> None:
        self._bytes = self._seconds = 0.0
        self.last = 0, 0.0  # The bytes and seconds of the last reply.
        self.last_at = -math.inf

    @property
    def rate(self) -> float | None:
        return self._bytes / self._seconds if self._seconds else None

    def note(self, size: int, seconds: float) -> None:
        kept = math.exp(-seconds / _AVERAGE_SECONDS)
        self._bytes = self._bytes * kept + size
        self._seconds = self._seconds * kept + seconds + 1e-6
        self.last, self.last_at = (size, seconds), trio.current_time()


class Pipeline:
    def __init__(self, neighbour: Neighbour, changes: Changes) -> None:
        self.neighbour, self.meter, self.bytes_due = neighbour, Meter(), 0
        self._changes, self._asked = changes, Changes()
        self._in_flight: deque[_Request] = deque()  # Oldest first.
        self._unsent: deque[bytes] = deque()
        self._free_since = -math.inf

    @property
    def has_room(self) -> bool:
        ahead = _TRIPS_AHEAD * self.neighbour.link.round_trip + _SECONDS_AHEAD
        window = min((self.meter.rate or 0) * ahead, _MOST_BYTES)
        return not self._in_flight or (
            self.bytes_due < window and len(self._in_flight) < _MOST_REQUESTS
        )

    def slowest_reply(self) -> tuple[int, float]:
        """The bytes and seconds of the reply that is due, or of the last if that took longer."""
        now = trio.current_time()
        if self.meter.rate is not None and now > self.meter.last_at + _MEMORY_SECONDS:
            self.meter.last = 0, 0.0
        due = (self._in_flight[0].size, now - self._due_since) if self._in_flight else (0, 0.0)
        return max(due, self.meter.last, key=lambda reply: reply[1])

    def ask(self, transfer: Transfer, piece: int) -> None:
        transfer.asked[self.neighbour] |= 1 << piece
        self._queue(transfer, piece, transfer.sizes[piece], transfer.request(piece))

    def ask_for_unsent(self, transfer: Transfer, among: int) -> None:
        first = lowest(among)
        bits = as_bytes(among >> first & (1 << PIECES_PER_MESSAGE) - 1)
        transfer.unnamed += 1
        request = GetUnsent(transfer.part, transfer.root, first, bits)
        self._queue(transfer, None, transfer.mean, request)

    async def run(self) -> None:
        while True:
            try:
                stream = await self.neighbour.link.open(FETCH_PROTOCOL)
                try:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._send, stream)
                        await self._receive(stream)
                finally:
                    await stream.aclose()
            except* (BadDataError, BreachError) as offences:
                self.neighbour.drop(str(offences.exceptions[0]))
            except* LinkError:
                if self._in_flight:
                    self.meter.note(0, trio.current_time() - self._due_since)
            self.give_up()
            await trio.sleep(_REOPEN_SECONDS)

    def give_up(self) -> None:
        self._unsent.clear()
        while self._in_flight:
            self._settle(is_refused=True)

    @property
    def _due_since(self) -> float:
        return max(self._in_flight[0].time, self._free_since)

    def _queue(
        self, transfer: Transfer, piece: int | None, size: int, request: messages.Message
    ) -> None:
        transfer.active_at = now = trio.current_time()
        self._in_flight.append(_Request(transfer, piece, size, now))
        self._unsent.append(messages.encode(request))
        self.bytes_due += size
        self._asked.notify()

    async def _send(self, stream: Stream) -> None:
        while True:
            await self._asked.until(lambda: bool(self._unsent))
            await stream.send(self._unsent.popleft())

    async def _receive(self, stream: Stream) -> None:
        while True:
            await self._asked.until(lambda: bool(self._in_flight))
            transfer, piece, size, _ = self._in_flight[0]
            limit = transfer.largest + PIECE_NUMBER_BYTES if piece is None else size
            seconds = _PATIENCE_SECONDS + limit / _LEAST_BYTES_PER_SECOND
            with trio.move_on_after(seconds) as deadline:
                reply = await stream.receive(limit, _PATIENCE_SECONDS)
            if deadline.cancelled_caught:
                raise LinkError("the reply is too slow")
            if reply != NOT_HELD:
                self.meter.note(len(reply), trio.current_time() - self._due_since)
            self._free_since = trio.current_time()
            if reply != NOT_HELD:
                await _take(transfer, piece, reply)
            self._settle(is_refused=reply == NOT_HELD)

    def _settle(self, is_refused: bool) -> None:
        transfer, piece, size, _ = self._in_flight.popleft()
        self.bytes_due -= size
        if piece is None:
            transfer.unnamed -= 1
            transfer.is_all_sent |= is_refused
        else:
            transfer.asked[self.neighbour] &= ~(1 << piece)
            transfer.refused[self.neighbour] |= is_refused << piece
        self._changes.notify()


async def _take(transfer: Transfer, piece: int | None, reply: bytes) -> None:
    if piece is None:
        piece, reply = int.from_bytes(reply[:PIECE_NUMBER_BYTES]), reply[PIECE_NUMBER_BYTES:]
        if piece not in transfer.sizes:
            raise BadDataError("A piece is none of those that were asked for.")
    if transfer.wants(piece):
        try:
            await trio.to_thread.run_sync(transfer.take, piece, reply)
            transfer.note_taken(piece)
        except OSError as error:
            transfer.error = error
