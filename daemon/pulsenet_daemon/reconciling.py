"""The one loop that changes a node's weights. Everything else only wakes it."""

import logging

import trio

from pulsenet._errors import PulsenetError
from pulsenet._store.replica import Replica
from pulsenet_daemon.building import Builder
from pulsenet_daemon.neighbours import Neighbours
from pulsenet_daemon.work import Activity, Changes, explained

log = logging.getLogger("pulsenet.node")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 30


class Reconciler:
    def __init__(
        self, replica: Replica, neighbours: Neighbours, activity: Activity, changes: Changes
    ) -> None:
        self._replica, self._neighbours = replica, neighbours
        self._activity, self._changes = activity, changes
        self.builder = Builder(replica, neighbours, activity, changes)
        self.lock = trio.StrictFIFOLock()  # Held by whoever changes the replica.
        self.fault: str | None = None
        self._stalled_since: float | None = None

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

    async def run(self) -> None:
        tried, pause, retry_at = None, 0, 0.0
        while True:
            changed = self._changes.upcoming
            async with self.lock:
                try:
                    with explained():
                        await self._inspect()
                        # A try may hash the whole model, so repeat a failed one only slowly.
                        if (situation := self._situation()) != tried:
                            tried, pause, retry_at = situation, 0, 0.0
                        if trio.current_time() >= retry_at:
                            try:
                                await self.catch_up()
                                await self.tidy()
                            finally:
                                pause = min(
                                    2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS
                                )
                                retry_at = trio.current_time() + pause
                            self._set_fault(None)
                except PulsenetError as error:
                    self._set_fault(str(error))
            await changed.wait()

    async def catch_up(self) -> None:
        """Move to the newest version in reach, once. The caller holds the lock."""
        await self._inspect()
        replica, head = self._replica, self._replica.store.chain.head
        lowest = replica.position + bool(replica.current)
        if head and head.version >= lowest and (built := await self.builder.build(lowest, None)):
            try:
                await trio.to_thread.run_sync(replica.switch, *built)
            finally:
                self._changes.notify()
            log.info("Version %d is verified.", built[0].version)

    async def tidy(self) -> None:
        """The caller holds the lock."""
        if not self._replica.is_tidy:
            await self._activity.run("Cutting an anchor", self._replica.tidy)
            if self._replica.is_tidy:
                self._changes.notify()

    async def _inspect(self) -> None:
        before = self._replica.copy, self._replica.holdings
        await self._activity.run("Checking the weights", self._replica.inspect)
        if (self._replica.copy, self._replica.holdings) != before:
            self._changes.notify()

    def _situation(self) -> object:
        replica = self._replica
        offers = {(each.id, each.holdings) for each in self._neighbours}
        return replica.store.chain.head, replica.copy, replica.holdings, replica.is_tidy, offers

    def _set_fault(self, fault: str | None) -> None:
        if fault != self.fault:
            if fault:
                log.error("Cannot advance. %s", fault)
            self.fault = fault
            self._changes.notify()
