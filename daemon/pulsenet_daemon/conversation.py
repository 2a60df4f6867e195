"""All that passes over one link: reports in both directions, and the neighbour's requests."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import limits, messages
from pulsenet._format.wire import Report
from pulsenet._store.replica import Replica
from pulsenet_daemon import serving
from pulsenet_daemon.heads import Heads
from pulsenet_daemon.neighbours import Neighbour
from pulsenet_daemon.transport import STATUS_PROTOCOL, LinkError, Stream
from pulsenet_daemon.work import Changes

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 35
SERVING_THREADS = 4


class Conversations:
    def __init__(
        self, replica: Replica, heads: Heads, changes: Changes, report: Callable[[], Report]
    ) -> None:
        self._replica, self._heads, self._changes, self._report = replica, heads, changes, report
        self._threads = trio.CapacityLimiter(SERVING_THREADS)
        self._latest: tuple[trio.Event, Report] | None = None

    async def hold(self, neighbour: Neighbour) -> None:
        one_reply = trio.StrictFIFOLock()  # So a slow reader ties up one segment, and no more.
        reports, heard = trio.open_memory_channel[Stream](1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._tell, neighbour)
            nursery.start_soon(self._listen, neighbour, heard)
            while True:
                protocol, stream = await neighbour.link.accept()
                if protocol == STATUS_PROTOCOL:
                    await reports.send(stream)
                else:
                    nursery.start_soon(self._serve, stream, one_reply)

    async def _tell(self, neighbour: Neighbour) -> None:
        stream = await neighbour.link.open(STATUS_PROTOCOL)
        told, told_head, due = None, None, 0.0
        while True:
            changed = self._changes.upcoming
            report, head = self._latest_report(), self._replica.store.chain.head
            if report != told or head != told_head or trio.current_time() >= due:
                news = head.encoded if head and head != told_head else None
                await stream.send(messages.encode(msgspec.structs.replace(report, head=news)))
                told, told_head, due = report, head, trio.current_time() + HEARTBEAT_SECONDS
            await changed.wait()

    def _latest_report(self) -> Report:
        """Made once for each change, however many neighbours are told."""
        if not self._latest or self._latest[0].is_set():
            self._latest = self._changes.upcoming, self._report()
        return self._latest[1]

    async def _listen(self, neighbour: Neighbour, heard: trio.MemoryReceiveChannel[Stream]) -> None:
        stream, head = None, None
        with trio.move_on_after(SILENCE_SECONDS):
            stream = await heard.receive()
        if stream is None:
            raise LinkError("the peer sent no report")
        try:
            while True:
                encoded = await stream.receive(limits.MESSAGE_BYTES, SILENCE_SECONDS)
                report = messages.decode(encoded, Report, "A report")
                # Its holdings count only once their records are here, or a join would be planned
                # from its working copy when its anchor is cheaper.
                if head := report.head or head:
                    eager = self._replica.current is not None
                    await self._heads.learn(neighbour, head, report.holdings, eager)
                neighbour.last_seen = time.time()
                if report != neighbour.report:
                    neighbour.report = report
                    self._changes.notify()
        except NewerFormatError as error:
            raise LinkError(str(error)) from error
        except BadDataError as error:
            neighbour.drop(str(error))

    async def _serve(self, stream: Stream, one_reply: trio.StrictFIFOLock) -> None:
        with suppress(LinkError):  # A neighbour closes a stream to take back its requests.
            while True:
                request = await stream.receive(limits.REQUEST_BYTES)
                async with one_reply:
                    await stream.send(
                        await trio.to_thread.run_sync(
                            serving.answer, self._replica, request, limiter=self._threads
                        )
                    )
