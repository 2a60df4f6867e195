"""Request merged patches: a request goes up the tree, and the patch comes back down it."""

import logging

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.holdings import Span
from pulsenet._format.wire import MOST_MERGE_REQUESTS, MergeRequest, MergeRequests
from pulsenet._os.pool import unwatched
from pulsenet._store.replica import Replica
from pulsenet._store.retention.policy import Extent
from pulsenet_daemon.mesh.feeds import Feed, on_change
from pulsenet_daemon.mesh.neighbours import ANSWER_SECONDS, PROBE_SECONDS, Neighbour, Neighbours
from pulsenet_daemon.mesh.tree import Tree
from pulsenet_daemon.sync.merge_estimate import Estimate, fulfilment
from pulsenet_daemon.tasks import Backoff, Changes, explained
from pulsenet_daemon.transfer.downloads import Downloads

log = logging.getLogger("pulsenet.node")

_PARENTS_TRIED = 2


class MergeRequester:
    def __init__(
        self,
        replica: Replica,
        downloads: Downloads,
        neighbours: Neighbours,
        tree: Tree,
        changes: Changes,
    ) -> None:
        self._replica, self._downloads = replica, downloads
        self._neighbours, self._tree, self._changes = neighbours, tree, changes
        self._own: list[MergeRequest] = []
        self.refused: set[MergeRequest] = set()  # Only on the trainer.

    async def wait_for(self, estimate: Estimate) -> None:
        """Request a merged patch, and wait until a neighbour has it or none is to be expected."""
        request = estimate.request

        def is_settled() -> bool:
            is_cut_off = not (self._tree.parent and self._tree.reaches_trainer)
            return is_cut_off or request in self._declined or bool(self._on_offer(request))

        self._own.append(request)
        self._changes.notify()
        try:
            for _ in range(_PARENTS_TRIED):
                self._tree.refresh()
                with trio.move_on_after(ANSWER_SECONDS):
                    await self._changes.until(lambda: is_settled() or self._is_accepted(request))
                    break
                if parent := self._tree.parent:  # It is frozen, or a node beyond it is.
                    parent.seems_frozen = True
            with trio.move_on_after(estimate.seconds if self._is_accepted(request) else 0):
                while True:
                    with trio.move_on_after(PROBE_SECONDS):
                        await self._changes.until(is_settled)
                    if is_settled() or not await self._has_live_parent():
                        break
        finally:
            self._own.remove(request)
            self._changes.notify()

    def feed(self, neighbour: Neighbour) -> Feed:
        def requests() -> MergeRequests:
            if neighbour is self._tree.parent:
                unmet = (each for each in self.unheld(self._own) if not self._on_offer(each))
                return MergeRequests(made=tuple(unmet)[:MOST_MERGE_REQUESTS])
            made = neighbour.merge_requests.made
            return MergeRequests(
                accepted=tuple(filter(self._is_accepted, made)),
                declined=tuple(request for request in made if request in self._declined),
            )

        return on_change(requests, MergeRequests())

    async def carry(self) -> None:
        """On a peer: fetch the merged patches that its children request, to pass them on."""
        backoff = Backoff(first=1, longest=30)
        while True:
            changed = self._changes.upcoming
            for span in filter(None, map(self._on_offer, self.unheld([]))):
                try:
                    with explained():
                        if await trio.to_thread.run_sync(self._has_room_for, span):
                            await self._downloads.blobs([span.part], unwatched)
                except PulsenetError as error:
                    log.warning("Cannot pass on a merged patch: %s", error)
                if self._replica.holdings.has(span.part):
                    backoff.reset()
                else:
                    await trio.sleep(backoff.next_pause())
            await changed.wait()

    async def _has_live_parent(self) -> bool:
        if (parent := self._tree.parent) and not await parent.answers():
            self._tree.refresh()
            return self._tree.parent is not parent
        return True

    def _has_room_for(self, span: Span) -> bool:
        record = self._replica.store.chain.record(span.version)
        return (
            record is not None and self._replica.room(Extent(record.dense_bytes)).left >= span.size
        )

    @property
    def _declined(self) -> set[MergeRequest]:
        return set(self._tree.parent.merge_requests.declined) if self._tree.parent else self.refused

    def _is_accepted(self, request: MergeRequest) -> bool:
        if parent := self._tree.parent:
            return request in parent.merge_requests.accepted or bool(self._on_offer(request))
        return self._tree.reaches_trainer

    def unheld(self, own: list[MergeRequest]) -> list[MergeRequest]:
        """The requests, among `own` and the children's, that this node has no patch for."""
        requests = set(own).union(*(child.merge_requests.made for child in self._tree.children))
        held = self._replica.holdings.merged
        return sorted(request for request in requests if not fulfilment(request, held))

    def _on_offer(self, request: MergeRequest) -> Span | None:
        awake = (each for each in self._neighbours if not each.seems_frozen)
        holdings = self._replica.holdings, *(each.holdings for each in awake)
        return fulfilment(request, (span for each in holdings for span in each.merged))
