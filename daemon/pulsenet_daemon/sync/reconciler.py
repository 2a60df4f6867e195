"""The one owner of a node's weights. A loop keeps them current, and all else only wakes it."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format.control import Verified, sendable
from pulsenet._format.record import Record, Signed
from pulsenet._os.pool import OnProgress
from pulsenet._store import scrub
from pulsenet._store.planner import Supply
from pulsenet._store.recoveries import goes_back
from pulsenet._store.replica import Replica
from pulsenet._store.retention.collector import collect_garbage
from pulsenet_daemon.sync.builder import Builder
from pulsenet_daemon.sync.journal import Journal, Stopwatch
from pulsenet_daemon.tasks import Activity, Backoff, Changes, explained

log = logging.getLogger("pulsenet.node")

_POLL_SECONDS = 0.5  # Between looks at the copy's times, however often news comes.


class Reconciler:
    def __init__(
        self,
        replica: Replica,
        builder: Builder,
        supply: Callable[[], Supply],
        repair_store: Callable[[], Awaitable[None]],
        activity: Activity,
        journal: Journal,
        changes: Changes,
    ) -> None:
        self._replica, self._builder, self._supply = replica, builder, supply
        self._repair_store, self._activity, self._changes = repair_store, activity, changes
        self._journal = journal
        self._stopwatch: Stopwatch | None = None  # It runs on between tries.
        self._lock = trio.StrictFIFOLock()
        self._backoff = Backoff(first=1, longest=30)
        self._polling = Backoff(first=_POLL_SECONDS, longest=_POLL_SECONDS)
        self._tried: object = None
        self._stalled_since: float | None = None
        self.found_no_route = False
        self.fault: str | None = None

    async def run(self) -> None:
        while True:
            changed, fault = self._changes.upcoming, self.fault
            try:
                with explained():
                    async with self._turn():
                        await self._step()
            except PulsenetError as error:
                self.fault = str(error)
            if self.fault != fault:
                log.warning("%s", self.fault or "The fault has cleared.")
                self._changes.notify()
            await changed.wait()

    async def publish(self, prepare: Callable[[], Callable[[OnProgress], Signed]]) -> Signed:
        """Publish a version. `prepare` returns the blocking work, once the node has caught up."""
        async with self._turn():
            try:
                await self._catch_up()
                return await self._activity.run("Publishing", prepare())
            except BadDataError:  # The base is damaged, and is repaired as on any peer.
                self._replica.mark_suspect()
                await self._catch_up()
                return await self._activity.run("Publishing", prepare())

    async def rebuild(
        self, version: int, hold: Callable[[Folder], None]
    ) -> tuple[Record, Folder] | None:
        """Build an older version, in a folder that `hold` must lease before it is collected."""
        async with self._turn():
            if rebuilt := await self._builder.exactly(version, self._journal.start()):
                hold(rebuilt[1])
            return rebuilt

    async def audit(self) -> None:
        async with self._turn():
            await trio.to_thread.run_sync(self._replica.audit)

    async def verify(self, repair: bool) -> Verified:
        check = partial(scrub.verify, self._replica)
        async with self._turn():
            found = remaining = await self._activity.run("Verifying", check)
            if found and repair:
                await self._catch_up()
                await self._collect_garbage()
                remaining = await self._activity.run("Verifying", check)
        return Verified([*map(sendable, found)], [*map(sendable, remaining)])

    @property
    def idle_seconds(self) -> float:
        if self._stalled_since is None or self._activity.progress:
            return 0
        return trio.current_time() - self._stalled_since

    def note_lag(self, head: int | None) -> None:
        """Start or stop the clock after which being behind counts as being stuck."""
        current = self._replica.current
        if head is None or (current and current.record.version >= head):
            self._stalled_since = None
        elif self._stalled_since is None or self._activity.progress:
            self._stalled_since = trio.current_time()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            before = self._own_situation()
            try:
                yield
            finally:
                if self._own_situation() != before:
                    self._changes.notify()

    async def _step(self) -> None:
        """Catch up if needed. A try may hash the whole model, so a failed one backs off."""
        if not self.fault and self._polling.is_due:
            self._polling.next_pause()
            await self._inspect()
        if not self.fault and self._is_at_rest():
            return
        situation = self._own_situation(), self._supply()
        if situation != self._tried:
            self._backoff.reset()
        elif not self._backoff.is_due:
            return
        self._tried = situation
        try:
            await self._catch_up()
            await self._collect_garbage()
        finally:
            self._backoff.next_pause()
        self.fault = None

    async def _catch_up(self) -> None:
        """Move to the newest version in reach, once."""
        await self._inspect()
        replica, head = self._replica, self._replica.store.chain.head
        lowest = max(replica.position, replica.current.record.version + 1 if replica.current else 0)
        chain, current = replica.store.chain, replica.current
        recovery = chain.last_recovery
        if current and recovery and goes_back(recovery, current.record, chain.record):
            lowest = max(lowest, recovery.version + 1)  # Not even on the way to a later version.
        if not head or head.version < lowest:
            self._stopwatch = None
            return
        stopwatch = self._stopwatch = self._stopwatch or self._journal.start()
        try:
            built = await self._builder.newest(lowest, stopwatch)
            self.found_no_route = not built
            if built:
                stopwatch.enter("switch")
                await trio.to_thread.run_sync(replica.switch, *built)
                self._journal.note_verified(built[0], stopwatch)
                self.fault = self._stopwatch = None
                self._changes.notify()
        finally:
            stopwatch.enter("wait")

    async def _collect_garbage(self) -> None:
        if not self._replica.is_collected:
            await self._repair_store()
            await self._activity.run("Cutting an anchor", partial(collect_garbage, self._replica))

    async def _inspect(self) -> None:
        before = self._replica.copy
        await self._activity.run("Checking the weights", self._replica.inspect)
        if self._replica.copy is not before:
            self._changes.notify()

    def _is_at_rest(self) -> bool:
        replica, current = self._replica, self._replica.current
        at_head = current is not None and current.record.version >= replica.store.chain.head_version
        return at_head and replica.is_collected and not replica.is_suspect

    def _own_situation(self) -> object:
        replica = self._replica
        head = replica.store.chain.head
        return head, replica.copy, replica.holdings, replica.is_collected, replica.is_suspect
