"""A trainer's return after it has lost track of its chain."""

import logging
from dataclasses import dataclass

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Recovered
from pulsenet._format.wire import GRACE_SECONDS
from pulsenet._store.replica import Replica
from pulsenet_daemon.mesh.heartbeat import LOST_SECONDS
from pulsenet_daemon.mesh.mesh import Mesh
from pulsenet_daemon.mesh.roster import GATHERING_SECONDS
from pulsenet_daemon.sync.heads import Heads
from pulsenet_daemon.sync.reconciler import Reconciler
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.trainer.authority import Authority
from pulsenet_daemon.trainer.signer import NOBODY, Signer

log = logging.getLogger("pulsenet.node")


@dataclass
class Recovery:
    """The recovery of one trainer. `recover` and `settle` may sign, so they need its turn."""

    is_automatic: bool
    mesh: Mesh
    replica: Replica
    heads: Heads
    reconciler: Reconciler
    authority: Authority
    signer: Signer
    changes: Changes

    async def recover(self) -> Recovered:
        """Sign the newest weights again if they can be had, so that peers download nothing."""
        replica, authority = self.replica, self.authority
        await self._until_asked()
        newest = self.heads.newest or 0
        if not newest and not authority.objection:
            raise PulsenetError("Nothing is published yet, so there is nothing to recover.")

        def has_newest() -> bool:
            return replica.current is not None and replica.current.record.version >= newest

        def is_hopeless() -> bool:
            has_lapsed = (self.heads.newest or 0) < max(newest, 1)  # Whoever told of it has gone.
            return has_lapsed or self.reconciler.idle_seconds >= GRACE_SECONDS

        await self.changes.until(lambda: has_newest() or is_hopeless())
        with authority.recovering():
            self.changes.notify()
            if has_newest() and (copy := replica.current):
                again = await self.signer.sign_again(copy.record, copy.folder)
                return Recovered(again.record, again.notes)
        log.info("The next publish will be a recovery, and will be sent whole.")
        return Recovered(None, [] if any(self.mesh.neighbours) else [NOBODY])

    async def settle(self) -> None:
        """Once after a start, let the members show whether this data folder is out of date."""
        if self.authority.is_starting:
            await self._until_asked()
            if self.is_automatic and self.authority.should_recover:
                await self.recover()
            self.authority.is_starting = False

    async def until_due(self) -> None:
        """Wait until a trainer with --recover should recover by itself.

        Once started, it gives way to a rival for as long as that runs, or they would take turns.
        """
        authority = self.authority
        while True:
            await self.changes.until(lambda: authority.should_recover)
            if authority.is_starting:
                return
            with trio.move_on_after(LOST_SECONDS):
                await self.changes.until(lambda: not authority.should_recover)
            if authority.should_recover and not self.authority.rivalry:
                return

    async def until_recovered(self) -> None:
        """With --recover, wait for a recovery that is coming, so that a publish need not fail."""
        authority = self.authority
        with trio.move_on_after(LOST_SECONDS + GRACE_SECONDS if self.is_automatic else 0):
            await self.changes.until(lambda: not authority.objection or bool(authority.rivalry))

    async def _until_asked(self) -> None:
        def has_asked() -> bool:
            if self.mesh.tree.seconds_as_root > GATHERING_SECONDS:
                return True
            linked = self.mesh.neighbours.linked()
            expects_any = self.authority.objection or any(entry.given for entry in self.mesh.book)
            have_spoken = all(each.report for each in linked) and bool(linked or not expects_any)
            return have_spoken and self.mesh.roster.has_gathered

        await self.mesh.roster.changes.until(has_asked)
