"""A request pipeline to one neighbour, with as many requests in flight as its link can carry.

More would arrive no sooner, and would hold pieces that another neighbour could have brought.
"""

import math
from collections import deque
from itertools import islice
from typing import NamedTuple

import trio

from pulsenet._errors import BadDataError
from pulsenet._format import bundles, messages
from pulsenet._format.bitsets import as_bytes, bits_of, lowest, numbers_in
from pulsenet._format.wire import (
    NOT_HELD,
    PIECE_NUMBER_BYTES,
    PIECES_PER_MESSAGE,
    GetBundle,
    GetUnsent,
    Request,
)
from pulsenet._os.pool import WORKERS
from pulsenet_daemon.mesh.neighbours import Neighbour
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, BreachError, LinkError, Stream
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.transfer.pieces import Transfer

_MOST_BYTES = 24 << 20  # Under way, or being stored. Segments count at their plain size.
_TAKERS = min(WORKERS, 4)  # Replies that are stored at once, while the next arrives.
_MOST_REQUESTS = 256
_TRIPS_AHEAD, _SECONDS_AHEAD = 3, 0.1
# Under the lowest --max-upload, shared among all links, a reply is no slower than these.
_PATIENCE_SECONDS, _LEAST_BYTES_PER_SECOND = 15, 80
_REOPEN_SECONDS = 1
_AVERAGE_SECONDS = 2
_MEMORY_SECONDS = 60  # After which a slow neighbour gets another chance.


class _Request(NamedTuple):
    transfer: Transfer
    pieces: int  # A bitset, which is empty if the neighbour is to choose.
    size: int
    time: float
    is_bundle: bool

    @property
    def longest_reply(self) -> int:
        if self.is_bundle:
            return max(self.transfer.largest + bundles.ENTRY_BYTES, self.transfer.bundle_bytes)
        return self.size if self.pieces else self.transfer.largest + PIECE_NUMBER_BYTES

    def payloads_in(self, reply: bytes) -> dict[int, bytes]:
        if self.is_bundle:
            found = dict(islice(bundles.decode_reply(reply), PIECES_PER_MESSAGE))
        elif self.pieces:
            found = {lowest(self.pieces): reply}
        else:
            found = {int.from_bytes(reply[:PIECE_NUMBER_BYTES]): reply[PIECE_NUMBER_BYTES:]}
        asked = {*numbers_in(self.pieces)} if self.pieces else self.transfer.sizes.keys()
        if not found.keys() <= asked:
            raise BadDataError("A piece is none of those that were asked for.")
        return found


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

    def ask(self, transfer: Transfer, first: int, among: int) -> int:
        """Request a piece, with any later ones of `among` that go in its bundle. Return them."""
        pieces, request = 1 << first, transfer.request(first)
        if most := self._bundle_bytes(transfer):
            pieces = bundles.first_bundle(among >> first << first, transfer.sizes.__getitem__, most)
        if pieces != 1 << first:
            request = GetBundle(transfer.part, transfer.root, *_window(pieces), most)
        transfer.asked[self.neighbour] |= pieces
        self._queue(transfer, pieces, transfer.size_of(pieces), request)
        return pieces

    def ask_for_unsent(self, transfer: Transfer, among: int) -> None:
        transfer.unnamed += 1
        place, most = (transfer.part, transfer.root, *_window(among)), self._bundle_bytes(transfer)
        request = GetBundle(*place, most, is_unsent=True) if most else GetUnsent(*place)
        self._queue(transfer, 0, max(transfer.mean, most), request)

    async def run(self) -> None:
        while True:
            try:
                stream = await self.neighbour.link.open(FETCH_PROTOCOL)
                try:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._send, stream)
                        await self._receive(stream, nursery)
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
            self._settle(self._in_flight.popleft(), 0)

    @property
    def _due_since(self) -> float:
        return max(self._in_flight[0].time, self._free_since)

    def _bundle_bytes(self, transfer: Transfer) -> int:
        return transfer.bundle_bytes if self.neighbour.hello.has_bundles else 0

    def _queue(self, transfer: Transfer, pieces: int, size: int, request: Request) -> None:
        transfer.active_at = now = trio.current_time()
        self._in_flight.append(_Request(transfer, pieces, size, now, type(request) is GetBundle))
        self._unsent.append(messages.encode(request))
        self.bytes_due += size
        self._asked.notify()

    async def _send(self, stream: Stream) -> None:
        while True:
            await self._asked.until(lambda: bool(self._unsent))
            await stream.send(self._unsent.popleft())

    async def _receive(self, stream: Stream, nursery: trio.Nursery) -> None:
        takers = trio.Semaphore(_TAKERS)
        while True:
            await self._asked.until(lambda: bool(self._in_flight))
            limit = self._in_flight[0].longest_reply
            seconds = _PATIENCE_SECONDS + limit / _LEAST_BYTES_PER_SECOND
            with trio.move_on_after(seconds) as deadline:
                reply = await stream.receive(limit, _PATIENCE_SECONDS)
            if deadline.cancelled_caught:
                raise LinkError("the reply is too slow")
            if reply != NOT_HELD:
                self.meter.note(len(reply), trio.current_time() - self._due_since)
            self._free_since = trio.current_time()
            if reply == NOT_HELD:
                self._settle(self._in_flight.popleft(), 0)
            else:
                await takers.acquire()
                nursery.start_soon(self._take, self._in_flight.popleft(), reply, takers)

    async def _take(self, request: _Request, reply: bytes, takers: trio.Semaphore) -> None:
        transfer, given = request.transfer, 0
        transfer.taking += 1
        try:
            payloads = request.payloads_in(reply)
            if lacking := transfer.lacking(pieces := bits_of(payloads)):
                fresh = {piece: payloads[piece] for piece in numbers_in(lacking)}
                await trio.to_thread.run_sync(transfer.take, fresh)
                transfer.note_taken(lacking)
            given = pieces
        except OSError as error:
            transfer.error = error
        finally:
            transfer.taking -= 1
            takers.release()
            self._settle(request, given)

    def _settle(self, request: _Request, given: int) -> None:
        transfer = request.transfer
        self.bytes_due -= request.size
        if request.pieces:
            transfer.asked[self.neighbour] &= ~request.pieces
            transfer.refused[self.neighbour] |= request.pieces & ~given
        else:
            transfer.unnamed -= 1
            transfer.is_all_sent |= not given
        self._changes.notify()


def _window(pieces: int) -> tuple[int, bytes]:
    """The lowest of the pieces, and the bits of as many from there as a request may name."""
    first = lowest(pieces)
    return first, as_bytes(pieces >> first & (1 << PIECES_PER_MESSAGE) - 1)
