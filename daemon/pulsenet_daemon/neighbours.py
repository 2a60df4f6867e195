"""The peers that this node is linked to, and those that it has lately lost."""

import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from pulsenet._format.control import PeerStatus
from pulsenet._format.wire import Hello, Holdings, Report
from pulsenet_daemon.transport import FETCH_PROTOCOL, Link, Stream

log = logging.getLogger("pulsenet.network")

LATELY_SECONDS = 30  # How long a lost peer still counts in the fleet, and a liar is kept out.
PATIENCE_SECONDS = 10  # For the next byte of a reply.
_MOST_LOST = 1024


class Neighbour:
    def __init__(self, link: Link, hello: Hello) -> None:
        self.link, self.hello, self.id = link, hello, link.peer_id
        self.report: Report | None = None
        self.head = 0
        self.last_seen = time.time()
        self.conflict: str | None = None  # Why its head cannot be followed.
        self.offence: str | None = None
        self.scope = trio.CancelScope()  # Around all use of the link.
        self._idle_streams: list[Stream] = []

    @property
    def is_linked(self) -> bool:
        return not self.scope.cancel_called

    @property
    def holdings(self) -> Holdings:
        return self.report.holdings if self.report and self.is_linked else Holdings()

    def drop(self, offence: str | None = None) -> None:
        if offence:
            log.warning(
                "Dropped %s (%s), which sent bad data: %s", self.hello.name, self.id, offence
            )
            self.offence = offence
        self.scope.cancel()

    @asynccontextmanager
    async def fetch_stream(self) -> AsyncIterator[Stream]:
        """A stream with no reply outstanding. It is kept, to save the next caller a round trip."""
        idle = self._idle_streams
        stream = idle.pop() if idle else await self.link.open(FETCH_PROTOCOL)
        try:
            yield stream
        except BaseException:
            await stream.aclose()
            raise
        idle.append(stream)

    def status(self) -> PeerStatus:
        report = self.report or Report("waiting", Holdings())
        if self.offence:
            reason: str | None = f"It was dropped for sending bad data: {self.offence}"
        elif not self.is_linked:
            reason = "It is out of touch. Check that it runs."
        else:
            reason = self.conflict or report.reason
        return PeerStatus(
            id=self.id,
            name=self.hello.name,
            role=self.hello.role,
            state=report.state,
            reason=reason,
            version=None if self.conflict else report.version,  # Its numbers are not ours.
            serving=report.serving,
            last_seen=self.last_seen,
        )


class Neighbours:
    def __init__(self) -> None:
        self._linked: dict[str, Neighbour] = {}
        self._lost: dict[str, tuple[float, Neighbour]] = {}  # Oldest first.

    def __iter__(self) -> Iterator[Neighbour]:
        """Those that are linked, and have said where they are."""
        return iter([each for each in self.linked() if each.report])

    def linked(self) -> list[Neighbour]:
        return [each for each in self._linked.values() if each.is_linked]

    def lately(self) -> list[Neighbour]:
        since = trio.current_time() - LATELY_SECONDS
        lost = (neighbour for when, neighbour in self._lost.values() if when > since)
        return [*self._linked.values(), *lost]

    def statuses(self) -> list[PeerStatus]:
        peers = (neighbour.status() for neighbour in self.lately())
        return sorted(peers, key=lambda peer: (peer.name, peer.id))

    def is_shunned(self, peer_id: str) -> bool:
        return any(each.offence for each in self.lately() if each.id == peer_id)

    @contextmanager
    def including(self, neighbour: Neighbour) -> Iterator[None]:
        self._lost.pop(neighbour.id, None)
        self._linked[neighbour.id] = neighbour
        log.info("Linked to %s.", neighbour.hello.name)
        try:
            with neighbour.scope:
                yield
        finally:
            neighbour.scope.cancel()
            log.info("The link to %s has ended.", neighbour.hello.name)
            del self._linked[neighbour.id]
            self._lost[neighbour.id] = trio.current_time(), neighbour
            if len(self._lost) > _MOST_LOST:
                del self._lost[next(iter(self._lost))]
