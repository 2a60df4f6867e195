"""What a node says about itself: to its clients, its neighbours, the fleet and its log."""

import logging
import time
from typing import TYPE_CHECKING

import trio

from pulsenet._format import limits
from pulsenet._format.control import Status, sendable
from pulsenet._format.wire import MEMBER_REASON_LENGTH, REASON_LENGTH, Hello, Member, Report, State
from pulsenet_daemon.api.waits import unreadiness
from pulsenet_daemon.status.state import Facts, condition, roughly

if TYPE_CHECKING:
    from pulsenet_daemon.node import Node

log = logging.getLogger("pulsenet.node")


class Describer:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._doing: str | None = None
        self._told_stuck: str | None = None
        self._latest: tuple[trio.Event, Report] | None = None

    def condition(self) -> tuple[State, str | None]:
        node = self._node
        copy, count = node.replica.copy, len(list(node.neighbours))
        state, reason = condition(
            Facts(
                is_trainer=node.is_trainer,
                head=node.heads.newest,
                version=copy.record.version if copy else None,
                damaged=bool(copy and copy.damaged_files),
                fault=self._fault,
                is_unserved=node.had != node.verified,
                idle_seconds=node.reconciler.idle_seconds,
                neighbours=count,
                dial_error=None if count else node.dialer.error,
                trainer=None if node.is_trainer else node.heartbeats.trainer,
                is_taken_over=node.authority.is_unrecovered,
                last_linked=node.replica.store.chain.head_version,
            )
        )
        return state, reason and sendable(reason)

    def status(self) -> Status:
        node = self._node
        unready, entries = unreadiness(node), node.journal.entries
        copy, current = node.replica.copy, node.replica.current
        state, reason = self.condition()
        peers = node.fleet.statuses()
        if node.heartbeats.trainer == "stopped":  # On purpose, so it needs nobody's attention.
            peers = [peer for peer in peers if peer.role != "trainer"]
        return Status(
            id=node.id,
            name=node.settings.name,
            channel=node.membership.credential.channel.hex(),
            role=node.settings.role,
            invitation=node.membership.invitation.name,
            state=state,
            reason=reason,
            head=node.heads.newest,
            version=copy.record.version if copy else None,
            step=copy.record.step if copy else None,
            hash=copy.record.state.hex() if copy else None,
            path=str(current.folder.path) if current else None,
            serving=node.serving,
            addresses=node.transport.addresses,
            peers=peers,
            unreachable=node.dialer.unreachable,
            bytes_sent=node.transport.bytes_sent,
            bytes_received=node.transport.bytes_received,
            repairs=node.replica.repairs,
            progress=node.activity.progress,
            trainer="running" if node.is_trainer else node.heartbeats.trainer,
            trainer_seen=None if (age := node.heartbeats.age) is None else time.time() - age,
            nonfinite=copy.record.nonfinite if copy else 0,
            exact=copy.record.exact if copy else True,
            residual=copy.record.residual if copy else 0,
            residual_max=copy.record.residual_max if copy else 0.0,
            held=node.replica.copies.holds(),
            engines=node.engines.statuses,
            weights_dir=sendable(str(node.settings.weights_dir)),
            ready=not unready,
            unready=unready and sendable(unready),
            published=copy.record.time / 1000 if copy else None,
            labels=copy.record.labels if copy else {},
            seconds_left=node.activity.seconds_left,
            bytes_saved=node.journal.bytes_saved,
            phases=entries[-1].phases if entries else {},
        )

    def member(self) -> Member:
        node = self._node
        report = self.report()
        reason = report.reason or (self._doing if report.state == "syncing" else None)
        return Member(
            id=node.id,
            name=node.settings.name,
            role=node.settings.role,
            invitation=node.membership.invitation.name,
            state=report.state,
            reason=reason and reason[:MEMBER_REASON_LENGTH],
            version=report.version,
            serving=report.serving,
            has_engine=report.has_engine,
        )

    def take_note(self) -> None:
        """Only once a tick, so that a quick step costs no word about its progress."""
        node = self._node
        self._doing = roughly(node.activity.progress)
        state, reason = self.condition()
        is_told = self._fault and not self._objection  # Other faults log themselves.
        stuck = reason if state == "stuck" and not is_told else None
        if stuck and stuck != self._told_stuck:
            log.warning("%s", stuck)
        self._told_stuck = stuck

    @property
    def _fault(self) -> str | None:
        node = self._node
        own = node.membership.fault or node.reconciler.fault or node.heads.fault
        return own or node.conflict or self._objection or node.engines.fault or node.watch_fault

    @property
    def _objection(self) -> str | None:
        """With --recover, a node that has just started is already on its way."""
        node = self._node
        if not node.is_trainer or (node.settings.recover and node.authority.is_starting):
            return None
        objection = node.authority.objection
        return objection and (f"{node.rivalry} {objection}" if node.rivalry else objection)

    def hello(self, proof: bytes, revocation: bytes | None) -> Hello:
        node = self._node
        return Hello(
            invitation=node.membership.credential.invitation,
            proof=proof,
            name=node.settings.name,
            role=node.settings.role,
            addresses=tuple(node.transport.addresses[: limits.ADDRESSES]),
            revocations=node.membership.revocations.summary,
            revocation=revocation,
        )

    def report(self) -> Report:
        """Made once for each change, however many neighbours are told."""
        node = self._node
        if not self._latest or self._latest[0].is_set():
            state, reason = self.condition()
            report = Report(
                state=state,
                holdings=node.replica.holdings,
                reason=reason and reason[:REASON_LENGTH],
                version=node.verified,
                serving=node.serving,
                has_engine=bool(node.engines),
            )
            self._latest = node.changes.upcoming, report
        return self._latest[1]
