"""A node: its parts, wired together, and what it says about itself."""

import trio

from pulsenet._format import limits
from pulsenet._format.control import Status, sendable
from pulsenet._format.wire import REASON_LENGTH, Hello, Report, State
from pulsenet._rules.condition import Facts, condition
from pulsenet._store.home import Identity
from pulsenet._store.replica import Replica
from pulsenet_daemon import admission
from pulsenet_daemon.conversation import Conversations
from pulsenet_daemon.dialling import Dialler
from pulsenet_daemon.heads import Heads
from pulsenet_daemon.neighbours import Neighbour, Neighbours
from pulsenet_daemon.reconciling import Reconciler
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.transport import Link, LinkError, Stream, Transport
from pulsenet_daemon.work import Activity, Changes

TICK_SECONDS = 1


class Node:
    """It is its transport's `Handler`. Set `transport` as soon as that is open, then `run`."""

    transport: Transport

    def __init__(self, settings: Settings, identity: Identity) -> None:
        self.settings, self.identity = settings, identity
        self._membership = identity.ticket.membership
        self.changes, self.activity, self.neighbours = Changes(), Activity(), Neighbours()
        self.replica = Replica(settings.data_dir, settings.weights_dir, self._membership.channel)
        self.heads = Heads(self.replica.store.chain, self.neighbours, self.changes)
        self.reconciler = Reconciler(self.replica, self.neighbours, self.activity, self.changes)
        self._dialler = Dialler(settings.peers + identity.ticket.addresses, self.changes)
        self._conversations = Conversations(self.replica, self.heads, self.changes, self._report)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.reconciler.run)
            nursery.start_soon(self.heads.follow_gossip)
            nursery.start_soon(self._dialler.run, self.transport)
            while True:  # Heartbeats, retries and the watch on the weights all ride on this.
                await trio.sleep(TICK_SECONDS)
                self.reconciler.note_lag(self.heads.newest)
                self.changes.notify()

    async def admit(self, stream: Stream, own_id: str, peer_id: str, dialled: bool) -> Hello:
        if self.neighbours.is_shunned(peer_id):
            await admission.refuse(stream, "This node sent it bad data. Run `pulsenet verify`.")
            raise LinkError("it is kept out for now, for sending bad data")
        hello = Hello(
            invitation=self._membership.invitation,
            proof=self._membership.prove(own_id, peer_id),
            name=self.settings.name,
            role=self.settings.role,
            addresses=tuple(self.transport.addresses[: limits.ADDRESSES]),
        )
        return await admission.admit(stream, self._membership, hello, own_id, peer_id, dialled)

    async def attend(self, link: Link, admitted: Hello) -> None:
        neighbour = Neighbour(link, admitted)
        try:
            with self.neighbours.including(neighbour):
                await self._conversations.hold(neighbour)
        finally:
            self.changes.notify()

    def overhear(self, message: bytes) -> bool:
        return self.heads.overhear(message)

    @property
    def has_asked_around(self) -> bool:
        """Until then, the head on disk may be long out of date."""
        return any(self.neighbours) or self._dialler.all_failed or self.settings.role == "trainer"

    @property
    def conflict(self) -> str | None:
        return next((each.conflict for each in self.neighbours if each.conflict), None)

    def condition(self) -> tuple[State, str | None]:
        copy = self.replica.copy
        state, reason = condition(
            Facts(
                is_trainer=self.settings.role == "trainer",
                head=self.heads.newest,
                version=copy.record.version if copy else None,
                damaged=bool(copy and copy.damaged_files),
                fault=self.reconciler.fault or self.heads.fault or self.conflict,
                idle_seconds=self.reconciler.idle_seconds,
                neighbours=len(list(self.neighbours)),
                dial_error=self._dialler.error,
            )
        )
        return state, reason and sendable(reason)

    def status(self) -> Status:
        copy, current = self.replica.copy, self.replica.current
        state, reason = self.condition()
        return Status(
            id=self.transport.peer_id,
            name=self.settings.name,
            channel=self._membership.channel.hex(),
            role=self.settings.role,
            state=state,
            reason=reason,
            head=self.heads.newest,
            version=copy.record.version if copy else None,
            step=copy.record.step if copy else None,
            hash=copy.record.state.hex() if copy else None,
            path=str(current.folder.path) if current else None,
            serving=None,
            addresses=self.transport.addresses,
            peers=self.neighbours.statuses(),
            bytes_sent=self.transport.bytes_sent,
            bytes_received=self.transport.bytes_received,
            repairs=self.replica.repairs,
            progress=self.activity.progress,
        )

    def _report(self) -> Report:
        state, reason = self.condition()
        current = self.replica.current
        return Report(
            state=state,
            holdings=self.replica.holdings,
            reason=reason and reason[:REASON_LENGTH],
            version=current.record.version if current else None,
        )
