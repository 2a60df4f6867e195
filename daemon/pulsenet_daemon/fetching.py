"""Get many small things from whichever neighbours have them, several at a time from each."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import trio

from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._errors import BadDataError
from pulsenet._format import messages
from pulsenet._format.wire import NOT_HELD, Holdings, Request
from pulsenet_daemon.neighbours import PATIENCE_SECONDS, Neighbour, Neighbours
from pulsenet_daemon.transport import LinkError, Stream

_PROVIDERS = 4
_BYTES_IN_FLIGHT = 12 << 20  # From each. Segments count at their plain size.
_REQUESTS_IN_FLIGHT = 256
_LEAST_BYTES_PER_SECOND = 16_000


@dataclass(eq=False)
class Want:
    request: Request
    size: int  # The most that a reply may have.
    offered: Callable[[Holdings], bool]
    take: Callable[[bytes], object]  # Checks and stores a reply, or raises `BadDataError`.
    claimed: bool = False
    done: bool = False
    refused_by: set[str] = field(default_factory=set)

    def may_ask(self, neighbour: Neighbour) -> bool:
        is_open = not self.claimed and neighbour.id not in self.refused_by
        return is_open and self.offered(neighbour.holdings)

    def note_refusal(self, neighbour: Neighbour) -> None:
        self.claimed = False
        self.refused_by.add(neighbour.id)


class Fetch:
    def __init__(self, wants: Sequence[Want], on_progress: OnProgress) -> None:
        self._wants, self._on_progress = wants, on_progress
        self._done, self._total = 0, sum(want.size for want in wants)

    async def run(self, neighbours: Neighbours) -> None:
        """Ends when each want is done, or has been refused by all who offered it."""
        while useful := [n for n in neighbours if any(want.may_ask(n) for want in self._wants)]:
            self._on_progress(self._done, self._total)
            # The trainer's uplink is the one that everybody needs.
            useful.sort(key=lambda each: (each.hello.role == "trainer", random.random()))
            async with trio.open_nursery() as nursery:
                for neighbour in useful[:_PROVIDERS]:
                    nursery.start_soon(self._draw_on, neighbour)

    async def _draw_on(self, neighbour: Neighbour) -> None:
        asked: deque[Want] = deque()
        try:
            async with neighbour.fetch_stream() as stream:
                unasked = (want for want in self._wants if want.may_ask(neighbour))
                while await _ask_ahead(stream, unasked, asked):
                    await self._receive(stream, asked[0], neighbour)
                    asked.popleft()
        except (LinkError, BadDataError) as error:
            neighbour.drop(str(error) if isinstance(error, BadDataError) else None)
            for want in asked:
                want.note_refusal(neighbour)

    async def _receive(self, stream: Stream, want: Want, neighbour: Neighbour) -> None:
        with trio.move_on_after(PATIENCE_SECONDS + want.size / _LEAST_BYTES_PER_SECOND) as limit:
            reply = await stream.receive(want.size, PATIENCE_SECONDS)
        if limit.cancelled_caught:
            raise LinkError("the reply is too slow")
        if reply == NOT_HELD:
            want.note_refusal(neighbour)
            return
        await trio.to_thread.run_sync(want.take, reply)
        want.done = True
        self._done += want.size
        self._on_progress(self._done, self._total)


async def _ask_ahead(stream: Stream, unasked: Iterator[Want], asked: deque[Want]) -> bool:
    """Keep the pipe full, and say whether any reply is due."""
    in_flight = sum(want.size for want in asked)
    while in_flight < _BYTES_IN_FLIGHT and len(asked) < _REQUESTS_IN_FLIGHT:
        if not (want := next(unasked, None)):
            break
        want.claimed = True
        asked.append(want)
        in_flight += want.size
        await stream.send(messages.encode(want.request))
    return bool(asked)
