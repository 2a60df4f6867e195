"""A trainer's return after it has lost track of its chain. Hold `node.publishing` around calls."""

import logging

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Recovered
from pulsenet._rules.condition import GRACE_SECONDS
from pulsenet_daemon.mesh.fleet import GATHERING_SECONDS
from pulsenet_daemon.mesh.pulse import LOST_SECONDS
from pulsenet_daemon.node import Node
from pulsenet_daemon.signing import sign_again

log = logging.getLogger("pulsenet.node")


async def recover(node: Node, secret: bytes) -> Recovered:
    """Sign the newest weights again if they can be had, so that peers download nothing."""
    replica, authority = node.replica, node.authority
    await _until_asked(node, everybody=True)
    newest, asked = node.heads.newest, len(list(node.neighbours))
    if not newest and not authority.objection:
        raise PulsenetError("Nothing is published yet, so there is nothing to recover.")

    def has_newest() -> bool:
        return bool(newest and replica.current and replica.current.record.version >= newest)

    def is_vain() -> bool:
        return not newest or node.reconciler.idle_seconds >= GRACE_SECONDS

    await node.changes.until(lambda: has_newest() or is_vain())
    authority.is_recovering = True
    node.changes.notify()
    notes = [] if asked else ["No peer answered. If one shows a fork later, recover again."]
    if not (has_newest() and (copy := replica.current)):
        log.info("The next publish will be a recovery, and will be sent whole.")
        return Recovered(None, notes)
    return Recovered((await sign_again(node, secret, copy.record, copy.folder)).record, notes)


async def settle(node: Node, secret: bytes) -> None:
    """Before signing, give a peer the chance to show that this data folder is out of date."""
    if not node.authority.has_signed:
        await _until_asked(node, everybody=False)
        if node.settings.recover and node.authority.should_recover:
            await recover(node, secret)


async def until_due(node: Node) -> None:
    """Until a trainer with --recover should, by itself.

    One that has signed gives way to a rival for as long as that runs, or they would take turns.
    """
    while True:
        await node.changes.until(lambda: node.authority.should_recover)
        if not node.authority.has_signed:
            return
        with trio.move_on_after(LOST_SECONDS):
            await node.changes.until(lambda: not node.authority.should_recover)
        if node.authority.should_recover and not node.pulse.has_rival:
            return


async def _until_asked(node: Node, everybody: bool) -> None:
    def has_asked() -> bool:
        if node.tree.seconds_as_root > GATHERING_SECONDS:
            return True
        if any(node.neighbours):
            return not everybody or node.fleet.has_gathered
        return not (everybody or any(entry.is_remembered or entry.given for entry in node.book))

    await node.fleet.changes.until(has_asked)
