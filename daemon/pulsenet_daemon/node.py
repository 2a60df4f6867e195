"""A node: its parts, wired together."""

from collections.abc import Mapping
from functools import partial

import trio

from pulsenet._format.control import Status
from pulsenet._format.wire import Member, State
from pulsenet._store.home import Identity
from pulsenet._store.replica import Replica
from pulsenet_daemon.conversation import Conversations
from pulsenet_daemon.engines.group import Engines
from pulsenet_daemon.mesh.address_book import AddressBook
from pulsenet_daemon.mesh.admission import Admission
from pulsenet_daemon.mesh.dialer import Dialer
from pulsenet_daemon.mesh.heartbeat import Heartbeats
from pulsenet_daemon.mesh.membership import Membership
from pulsenet_daemon.mesh.neighbours import Admitted, Neighbour, Neighbours
from pulsenet_daemon.mesh.roster import Fleet
from pulsenet_daemon.mesh.tree import Tree
from pulsenet_daemon.p2p.transport import Link, Stream, Transport
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.status.reporter import Describer
from pulsenet_daemon.sync import repair
from pulsenet_daemon.sync.builder import Builder
from pulsenet_daemon.sync.gatherer import Gatherer
from pulsenet_daemon.sync.heads import Heads
from pulsenet_daemon.sync.journal import Journal
from pulsenet_daemon.sync.merge_requests import MergeRequester
from pulsenet_daemon.sync.reconciler import Reconciler
from pulsenet_daemon.tasks import Activity, Changes
from pulsenet_daemon.trainer.authority import Authority
from pulsenet_daemon.trainer.merges import serve_requests
from pulsenet_daemon.transfer.downloads import Downloads
from pulsenet_daemon.transfer.scheduler import Scheduler
from pulsenet_daemon.transfer.upload import Uploader

TICK_SECONDS = 1
_FAREWELL_SECONDS = 0.2
_ROSTER_SECONDS = 2  # After which as much of the fleet is shown as is known.


class Node:
    """It is its transport's `Handler`. Set `transport` as soon as that is open, then `run`."""

    transport: Transport
    metadata_files: Mapping[str, int] = {}  # The base's config and tokenizer, as open files.
    watch_fault: str | None = None  # Why the newest watched checkpoint is not published.

    def __init__(self, settings: Settings, identity: Identity, peer_id: str) -> None:
        self.settings, self.identity, self.id = settings, identity, peer_id
        self.is_trainer = settings.role == "trainer"
        self.publishing = trio.StrictFIFOLock()
        data, credential = settings.data_dir, identity.ticket.credential
        self.changes = changes = Changes()
        self.activity = activity = Activity()
        self.neighbours = neighbours = Neighbours()
        self.replica = replica = Replica(
            data, settings.weights_dir, credential.channel, self.is_trainer, settings.max_disk
        )
        self.authority = Authority(settings, replica, neighbours)
        signer = self.authority if self.is_trainer else None
        self.heads = Heads(replica.store.chain, signer, neighbours, changes)
        self.heartbeats = Heartbeats(credential.channel, changes)
        self.journal = journal = Journal(lambda: self.transport.bytes_received)
        self._describer = describer = Describer(self)

        self.membership = Membership(data, credential, neighbours, changes)
        self.book = AddressBook(data, neighbours, changes)
        self.book.give(identity.ticket.addresses, settings.peers)
        self.tree = Tree(peer_id, self.is_trainer, neighbours, changes)
        self.fleet = Fleet(self.member, neighbours, self.tree, self.book, self.membership, changes)
        self._admission = Admission(self.membership, neighbours, self.book, describer.hello)
        self.dialer = Dialer(peer_id, self.book, neighbours, self.tree, self.membership, changes)

        scheduler = Scheduler(neighbours, self.tree, changes)
        downloads = Downloads(replica, scheduler, neighbours, changes)
        self._requester = MergeRequester(replica, downloads, neighbours, self.tree, changes)
        gatherer = Gatherer(replica, downloads, neighbours, activity, changes)
        builder = Builder(replica, gatherer, downloads, self._requester, activity, settings.seed)
        repair_store = partial(repair.repair_store, replica, downloads)
        self.reconciler = Reconciler(
            replica, builder, gatherer.supply, repair_store, activity, journal, changes
        )
        self.engines = Engines(settings, replica, changes)
        self._uploader = Uploader(replica, settings.max_upload)
        self._conversations = Conversations(
            replica=replica,
            heads=self.heads,
            membership=self.membership,
            heartbeats=self.heartbeats,
            book=self.book,
            tree=self.tree,
            fleet=self.fleet,
            scheduler=scheduler,
            uploader=self._uploader,
            requester=self._requester,
            changes=changes,
            report=describer.report,
        )

    async def run(self) -> None:
        self.heartbeats.begin()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.reconciler.run)
            nursery.start_soon(repair.keep_scrubbing, self.replica, self.reconciler.audit)
            nursery.start_soon(self._conversations.run)
            nursery.start_soon(self.book.keep_saved)
            nursery.start_soon(self.heads.follow_gossip)
            nursery.start_soon(self.dialer.run, self.transport)
            nursery.start_soon(self.engines.run)
            if secret := self.identity.channel_secret:
                base = self.settings.base
                nursery.start_soon(
                    serve_requests, self._requester, self.replica, secret, base, self.changes
                )
            else:
                nursery.start_soon(self._requester.carry)
            while True:  # Heartbeats, retries and the watch on the weights all ride on this.
                self._beat()
                self.membership.enforce()
                self.tree.refresh()
                await trio.sleep(TICK_SECONDS)
                self.reconciler.note_lag(self.heads.newest)
                self._describer.take_note()
                self._uploader.review_demand()
                self.tree.is_ailing = bool(self.reconciler.fault)
                if not self.activity.progress:
                    self.dialer.thin_out()
                self.changes.notify()

    async def say_farewell(self) -> None:
        if self.is_trainer and any(self.neighbours):
            self._beat(is_last=True)
            await trio.sleep(_FAREWELL_SECONDS)

    async def admit(self, stream: Stream, own_id: str, peer_id: str, dialled: bool) -> Admitted:
        return await self._admission.admit(stream, own_id, peer_id, dialled)

    async def attend(self, link: Link, admitted: Admitted) -> None:
        neighbour = Neighbour(link, admitted)
        try:
            with self.neighbours.including(neighbour):
                self.book.note_link(neighbour)
                self.changes.notify()
                await self._conversations.hold(neighbour)
        finally:
            self.book.note_link(neighbour)
            self.fleet.part_from(neighbour)
            self.tree.refresh()
            self.changes.notify()

    def overhear(self, message: bytes) -> bool:
        return self.heads.overhear(message)

    @property
    def has_asked_around(self) -> bool:
        """Until then, the head on disk may be long out of date."""
        return any(self.neighbours) or self.dialer.all_failed or self.is_trainer

    @property
    def verified(self) -> int | None:
        return current.record.version if (current := self.replica.current) else None

    @property
    def serving(self) -> int | None:
        return self.engines.serving

    @property
    def had(self) -> int | None:
        """The version that counts for a wait."""
        return self.serving if self.engines else self.verified

    @property
    def conflict(self) -> str | None:
        return next((each.conflict for each in self.neighbours if each.conflict), None)

    @property
    def rivalry(self) -> str | None:
        has_rival = self.is_trainer and self.heartbeats.has_rival
        return "Another trainer is running with this key. Stop one." if has_rival else None

    def condition(self) -> tuple[State, str | None]:
        return self._describer.condition()

    def status(self) -> Status:
        return self._describer.status()

    async def call_for_roster(self) -> None:
        """So that `status` has the whole fleet. Its changes then flow here for a while."""
        self.fleet.watch()
        with trio.move_on_after(_ROSTER_SECONDS):
            await self.fleet.changes.until(lambda: self.fleet.is_known)

    def member(self) -> Member:
        return self._describer.member()

    def _beat(self, is_last: bool = False) -> None:
        """A trainer that may not sign has no pulse either, so that its successor has no rival."""
        if (secret := self.identity.channel_secret) and not self.authority.objection:
            self.heartbeats.beat(secret, is_last)
