"""The one way to a new record, for a checkpoint, a rollback and a recovery alike.

Hold `node.publishing` around each call.
"""

import logging
from collections.abc import Callable
from functools import partial

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format.control import Publication
from pulsenet._format.record import Record, Signed
from pulsenet._os.pool import OnProgress
from pulsenet._store.publication import Offer, publish
from pulsenet_daemon.node import Node
from pulsenet_daemon.sync.journal import Stopwatch
from pulsenet_daemon.trainer.handover import until_handed_over
from pulsenet_daemon.trainer.notes import surprises

log = logging.getLogger("pulsenet.node")

NOBODY = "No peer answered. If the fleet is up, give a member's address with --peer."


async def sign(node: Node, secret: bytes, offer: Offer) -> Publication:
    replica, authority, stopwatch = node.replica, node.authority, node.journal.start()

    def prepare() -> Callable[[OnProgress], Signed]:
        authority.check()  # Peers may have had news meanwhile.
        every, recovery = node.settings.anchor_every, authority.recovery_version()
        work = partial(publish, replica, secret, offer, every, recovery=recovery)
        return partial(_timed, work, stopwatch)

    authority.check()
    before = replica.copy.folder.manifest.layout if replica.copy else None
    signed = await node.reconciler.publish(prepare)
    with trio.CancelScope(shield=True):
        await authority.note_signed(signed)
    node.changes.notify()
    record = signed.record
    node.journal.note_published(record, stopwatch)
    await node.transport.announce(signed.encoded)
    await until_handed_over(node, record.version)
    notes = surprises(before, offer.source.layout)
    if record.nonfinite:
        notes.append(
            f"{record.nonfinite:,} weights became NaN or infinite. Peers get them as they are. "
            "`pulsenet rollback` goes back, and `serve --refuse-nonfinite` prevents it."
        )
        log.warning("Version %d: %s", record.version, notes[-1])
    if (fault := node.conflict or node.rivalry) and not record.is_recovery:
        notes.append(fault)
    if record.is_recovery and not any(node.neighbours):
        notes.append(NOBODY)
    return Publication(record, notes)


def _timed(work: Callable[[OnProgress], Signed], stopwatch: Stopwatch, show: OnProgress) -> Signed:
    def on_progress(done: int, total: int) -> None:
        stopwatch.enter("switch" if done >= total else "diff")
        show(done, total)

    stopwatch.enter("diff")
    return work(on_progress)


async def sign_again(node: Node, secret: bytes, record: Record, folder: Folder) -> Publication:
    """Make an earlier version the next. A copy's files are not reused while they are open."""
    with open_all(folder.files) as descriptors:
        try:
            source = await trio.to_thread.run_sync(Source, descriptors)
            return await sign(node, secret, Offer(source, record.step, record.labels, record))
        except PulsenetError:
            node.replica.mark_suspect()  # So that a damaged copy is repaired before the next try.
            raise
