"""Learn the chain from gossip and from neighbours. Neighbours alone are enough."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import trio

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import limits, messages
from pulsenet._format.holdings import Holdings
from pulsenet._format.record import Signed, verify_record
from pulsenet._format.wire import RECORDS_PER_REPLY, GetRecords, Records
from pulsenet._os import files
from pulsenet._store.chain import Chain, ForkError
from pulsenet_daemon.mesh.neighbours import LATELY_SECONDS, Neighbour, Neighbours
from pulsenet_daemon.tasks import Changes

log = logging.getLogger("pulsenet.chain")

_REPLY_BYTES = (RECORDS_PER_REPLY + 1) * limits.RECORD_BYTES


class Heads:
    def __init__(self, chain: Chain, neighbours: Neighbours, changes: Changes) -> None:
        # A trainer must note that another has signed, before it stores the record.
        self.before_learning: Callable[[Signed], Awaitable[None]] | None = None
        self._chain, self._neighbours, self._changes = chain, neighbours, changes
        self._extending = trio.Lock()
        self._gossiped: Signed | None = None
        self._gossiped_at = 0.0
        self.fault: str | None = None

    @property
    def newest(self) -> int | None:
        """The newest version known to be signed, whether or not its record is linked up yet."""
        # Hearsay lapses, or a fork that has gone would leave this node behind for ever.
        heard = [each.head for each in self._neighbours.linked() if not each.conflict]
        if self._gossiped and trio.current_time() < self._gossiped_at + LATELY_SECONDS:
            heard.append(self._gossiped.version)
        return max([self._chain.head_version, *heard]) or None

    def overhear(self, message: bytes) -> bool:
        try:
            signed = verify_record(self._chain.channel, message)
        except (BadDataError, NewerFormatError):
            return False
        if self._gossiped and signed.version <= self._gossiped.version:
            return False
        self._gossiped, self._gossiped_at = signed, trio.current_time()
        self._changes.notify()
        return True

    async def follow_gossip(self) -> None:
        taken = None
        while True:
            changed = self._changes.upcoming
            if self._gossiped and self._gossiped is not taken:
                taken = self._gossiped
                with suppress(ForkError, OSError):  # A neighbour's report brings these up too.
                    await self._extend([taken])
            await changed.wait()

    async def learn(self, neighbour: Neighbour, head: bytes, wanted: Holdings, eager: bool) -> None:
        """Link up a neighbour's head, and the records back to the oldest state in `wanted`.

        With `eager`, take a batch of older history too, so that others can check descent.
        """
        try:
            own = self._chain.head
            is_own = own is not None and own.encoded == head  # As it nearly always is.
            signed = own if own and is_own else verify_record(self._chain.channel, head)
            neighbour.head = signed.version
            await self._reach(neighbour, signed)
            oldest = min(wanted.anchors + wanted.copies, default=signed.version)
            while await self._fill_gap(neighbour, oldest):
                pass
            if eager:
                await self._fill_gap(neighbour, 1, durable=False)  # No rebuild depends on these.
            neighbour.conflict, neighbour.is_forked, self.fault = None, False, None
        except (ForkError, NewerFormatError) as conflict:
            if neighbour.conflict is None:
                log.error("%s: %s", neighbour.hello.name, conflict)
            neighbour.conflict, neighbour.is_forked = str(conflict), isinstance(conflict, ForkError)
        except OSError as error:
            if not self.fault:
                log.warning("Cannot store a record: %s", error)
            self.fault = str(files.explain(error))

    async def _reach(self, neighbour: Neighbour, head: Signed) -> None:
        while not await self._extend([head]):
            between = await self._ask(neighbour, self._chain.head_version + 1, head.version - 1)
            if not between or not await self._extend(between):
                return

    async def _extend(self, records: Sequence[Signed]) -> bool:
        """Add records to the chain, or return False if some are missing before them."""
        async with self._extending:
            before = self._chain.head_version
            if not self._chain.can_judge(records[0]):
                return False
            if records[-1] != self._chain.head:
                if self.before_learning:
                    await self.before_learning(records[-1])
                await trio.to_thread.run_sync(self._chain.extend, records)
        if self._chain.head_version != before:
            self._changes.notify()
        return True

    async def _fill_gap(self, neighbour: Neighbour, oldest: int, durable: bool = True) -> bool:
        gap = self._chain.newest_gap()
        if gap is None or gap < oldest:
            return False
        records = await self._ask(neighbour, max(gap - RECORDS_PER_REPLY + 1, oldest), gap)
        await trio.to_thread.run_sync(self._chain.fill_in, records, durable)
        return self._chain.newest_gap() != gap

    async def _ask(self, neighbour: Neighbour, first: int, last: int) -> list[Signed]:
        reply = await neighbour.ask(GetRecords(first, last), _REPLY_BYTES)
        encoded = messages.decode(reply, Records, "A list of records").records if reply else ()
        records = [verify_record(self._chain.channel, each) for each in encoded]
        versions = [signed.version for signed in records]
        if versions != sorted(set(versions)) or not all(first <= v <= last for v in versions):
            raise BadDataError("The records are not those that were asked for.")
        # Of a run with a hole in it, nothing past the hole can be linked up.
        return [s for at, s in enumerate(records) if s.version == records[0].version + at]
