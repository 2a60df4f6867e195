"""A trainer's return after it has lost track of its chain."""

import logging

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Recovered
from pulsenet._format.wire import GRACE_SECONDS
from pulsenet_daemon.mesh.heartbeat import LOST_SECONDS
from pulsenet_daemon.mesh.roster import GATHERING_SECONDS
from pulsenet_daemon.node import Node
from pulsenet_daemon.trainer.signer import NOBODY, sign_again

log = logging.getLogger("pulsenet.node")


async def recover(node: Node, secret: bytes) -> Recovered:
    """Sign the newest weights again if they can be had, so that peers download nothing.

    Hold `node.publishing`.
    """
    replica, authority = node.replica, node.authority
    await _until_asked(node)
    newest = node.heads.newest or 0
    if not newest and not authority.objection:
        raise PulsenetError("Nothing is published yet, so there is nothing to recover.")

    def has_newest() -> bool:
        return replica.current is not None and replica.current.record.version >= newest

    def is_vain() -> bool:
        has_lapsed = (node.heads.newest or 0) < max(newest, 1)  # Whoever told of it has gone.
        return has_lapsed or node.reconciler.idle_seconds >= GRACE_SECONDS

    await node.changes.until(lambda: has_newest() or is_vain())
    with authority.recovering():
        node.changes.notify()
        if has_newest() and (copy := replica.current):
            again = await sign_again(node, secret, copy.record, copy.folder)
            return Recovered(again.record, again.notes)
    log.info("The next publish will be a recovery, and will be sent whole.")
    return Recovered(None, [] if any(node.neighbours) else [NOBODY])


async def settle(node: Node, secret: bytes) -> None:
    """Once after a start, let the members show whether this data folder is out of date.

    Hold `node.publishing`.
    """
    if node.authority.is_starting:
        await _until_asked(node)
        if node.settings.recover and node.authority.should_recover:
            await recover(node, secret)
        node.authority.is_starting = False


async def until_due(node: Node) -> None:
    """Until a trainer with --recover should, by itself.

    Once started, it gives way to a rival for as long as that runs, or they would take turns.
    """
    authority = node.authority
    while True:
        await node.changes.until(lambda: authority.should_recover)
        if authority.is_starting:
            return
        with trio.move_on_after(LOST_SECONDS):
            await node.changes.until(lambda: not authority.should_recover)
        if authority.should_recover and not node.heartbeats.has_rival:
            return


async def until_recovered(node: Node) -> None:
    """With --recover, a publish waits for a recovery that is coming, rather than fail the job."""
    with trio.move_on_after(LOST_SECONDS + GRACE_SECONDS if node.settings.recover else 0):
        await node.changes.until(lambda: not node.authority.objection or node.heartbeats.has_rival)


async def _until_asked(node: Node) -> None:
    def has_asked() -> bool:
        if node.tree.seconds_as_root > GATHERING_SECONDS:
            return True
        linked = node.neighbours.linked()
        expects_any = node.authority.objection or any(entry.given for entry in node.book)
        have_spoken = all(each.report for each in linked) and bool(linked or not expects_any)
        return have_spoken and node.fleet.has_gathered

    await node.fleet.changes.until(has_asked)
