"""Find a folder for a client to read, and lease it until the client has a lease of its own."""

import os
from contextlib import ExitStack
from dataclasses import dataclass

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import NotKeptError, PulsenetError
from pulsenet._format.control import DeltaIndex, Locate, Located
from pulsenet._format.holdings import Holdings
from pulsenet._format.record import Record
from pulsenet._os import lease
from pulsenet._store.replica import Copy, Replica
from pulsenet_daemon.api.waits import Tell, until_clear
from pulsenet_daemon.status.health import Health
from pulsenet_daemon.sync.reconciler import Reconciler
from pulsenet_daemon.tasks import Changes


@dataclass
class Locator:
    health: Health
    replica: Replica
    reconciler: Reconciler
    changes: Changes

    async def answer(self, held: ExitStack, tell: Tell, request: Locate) -> Located:
        """Locate a version, and for a taker also the deltas that lead there."""
        record, folder = await self.locate(held, tell, request)
        found = record, str(folder.path), folder.manifest.encode()
        if not (taker := request.taker):
            return Located(*found)
        deltas, base = self.replica.deltas, taker.state or record.state
        deltas.want(taker.id, [base, record.state], taker.fingerprints)
        held.callback(deltas.want, taker.id, [record.state], taker.fingerprints)
        chain = deltas.between(base, record.state) or ()
        indexes = tuple(DeltaIndex(str(each.path), each.extents.tobytes()) for each in chain)
        return Located(*found, indexes, deltas.fingerprints(record.state))

    async def locate(self, held: ExitStack, tell: Tell, request: Locate) -> tuple[Record, Folder]:
        def hold(folder: Folder) -> None:
            if (descriptor := lease.hold(folder.path)) is not None:
                held.callback(os.close, descriptor)

        current = await self._untouched_copy(request, tell)
        if not request.version or request.version == current.record.version:
            hold(current.folder)
            return current.record, current.folder
        if rebuilt := await self.reconciler.rebuild(request.version, hold):
            return rebuilt
        raise NotKeptError(
            f"Version {request.version} is not kept, here or by a neighbour. "
            f"This node has {_versions_kept(self.replica.holdings)}."
        )

    async def _untouched_copy(self, request: Locate, tell: Tell) -> Copy:
        """The current copy, once its stamps are checked. The loop checks only between its jobs."""
        health, replica, suspect = self.health, self.replica, None
        began, reported = trio.current_time(), request.damaged

        def obstacle() -> str | None:
            lacking = health.lack(health.verified, request.version or 1)
            is_busy = health.condition()[0] in ("syncing", "repairing")
            if lacking and health.has_asked_around and not (is_busy or request.patient):
                raise PulsenetError(lacking)
            checking = "The weights are being checked." if replica.current is suspect else None
            return lacking or checking

        while True:
            left = request.timeout and max(began + request.timeout - trio.current_time(), 0)
            await until_clear(self.changes, obstacle, left, tell)
            if copy := replica.current:
                is_touched = copy.stamps != await trio.to_thread.run_sync(copy.folder.stamps)
                if copy is not replica.current:  # Its files may be in another copy by now.
                    continue
                if not is_touched and str(copy.folder.path) != reported:
                    return copy
                suspect, reported = copy, None
                replica.mark_suspect(copy)
                self.changes.notify()


def _versions_kept(own: Holdings) -> str:
    ends = {first - 1: last for first, last in own.patches}
    runs: dict[int, int] = {}  # From the last version of each to its first.
    for start in sorted({*own.anchors, *own.copies}):
        last = next((end for base, end in ends.items() if base <= start < end), start)
        runs.setdefault(last, start)
    spans = [str(last) if first == last else f"{first} to {last}" for last, first in runs.items()]
    return f"version{'s' * (spans != [str(*own.copies)])} {', '.join(spans)}"
