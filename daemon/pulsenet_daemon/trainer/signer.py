"""The one way to a new record, for a checkpoint, a rollback and a recovery alike."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format.control import Publication
from pulsenet._format.record import Record, Signed
from pulsenet._os.pool import OnProgress
from pulsenet._store.chain import StepBackError
from pulsenet._store.publication import Offer, publish
from pulsenet._store.replica import Replica
from pulsenet_daemon.mesh.mesh import Mesh
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.sync.journal import Journal, Stopwatch
from pulsenet_daemon.sync.reconciler import Reconciler
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.trainer.authority import Authority
from pulsenet_daemon.trainer.handover import Handover
from pulsenet_daemon.trainer.notes import surprises

log = logging.getLogger("pulsenet.node")

NOBODY = "No peer answered. If the fleet is up, give a member's address with --peer."


@dataclass
class Signer:
    secret: bytes = field(repr=False)
    settings: Settings
    mesh: Mesh
    replica: Replica
    reconciler: Reconciler
    journal: Journal
    authority: Authority
    handover: Handover
    changes: Changes

    async def sign(self, offer: Offer, check: Callable[[], None] | None = None) -> Publication:
        """Sign an offer, unless `check` raises once the node has caught up."""
        replica, authority, stopwatch = self.replica, self.authority, self.journal.start()

        def prepare() -> Callable[[OnProgress], Signed]:
            authority.check()  # Peers may have had news meanwhile.
            if check:
                check()
            every, recovery = self.settings.anchor_every, authority.recovery_version()
            work = partial(publish, replica, self.secret, offer, every, recovery=recovery)
            return partial(_timed, work, stopwatch)

        authority.check()
        before = replica.copy.folder.manifest.layout if replica.copy else None
        signed = await self.reconciler.publish(prepare)
        with trio.CancelScope(shield=True):
            await authority.note_signed(signed)
        self.changes.notify()
        record = signed.record
        self.journal.note_published(record, stopwatch)
        await self.mesh.transport.announce(signed.encoded)
        if self.settings.key_file:
            await self.handover.until_saved(record.version)
        notes = surprises(before, offer.source.layout, was_published=offer.restores is not None)
        if record.nonfinite:
            notes.append(
                f"{record.nonfinite:,} weights became NaN or infinite. Peers get them as they are. "
                "`pulsenet rollback` goes back, and `serve --refuse-nonfinite` prevents it."
            )
            log.warning("Version %d: %s", record.version, notes[-1])
        if (fault := self.mesh.neighbours.conflict or authority.rivalry) and not record.is_recovery:
            notes.append(fault)
        if record.is_recovery and not any(self.mesh.neighbours):
            notes.append(NOBODY)
        return Publication(record, notes)

    async def sign_again(
        self, record: Record, folder: Folder, check_newest: Callable[[], None] | None = None
    ) -> Publication:
        """Make an earlier version the next. With no check that it is the newest, it rolls back."""
        with open_all(folder.files) as descriptors:  # Open files are not reused.
            try:
                source = await trio.to_thread.run_sync(Source, descriptors)
                offer = Offer(source, record.step, record.labels, record)
                return await self.sign(offer._replace(is_rollback=not check_newest), check_newest)
            except StepBackError:
                raise
            except PulsenetError:
                self.replica.mark_suspect()  # A damaged copy is then repaired before a retry.
                raise


def _timed(work: Callable[[OnProgress], Signed], stopwatch: Stopwatch, show: OnProgress) -> Signed:
    def on_progress(done: int, total: int) -> None:
        stopwatch.enter("switch" if done >= total else "diff")
        show(done, total)

    stopwatch.enter("diff")
    return work(on_progress)
