"""Make a verified folder of a version, from whatever is at hand or can be fetched.

A route that yields only some segments is no failure: the next is planned for the rest.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import msgspec
import trio

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.replay import Replay
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import Patch
from pulsenet._format.record import Record
from pulsenet._rules.planner import Item, Kind, Route, Supply, plan
from pulsenet._store.replica import Replica
from pulsenet_daemon.downloads import Downloads
from pulsenet_daemon.neighbours import Neighbours
from pulsenet_daemon.work import Activity, Changes


class _UnavailableError(Exception):
    def __init__(self, items: Iterable[Item]) -> None:
        self.items = set(items)


class Builder:
    def __init__(
        self, replica: Replica, neighbours: Neighbours, activity: Activity, changes: Changes
    ) -> None:
        self._replica, self._store, self._neighbours = replica, replica.store, neighbours
        self._activity, self._changes = activity, changes
        self._downloads = Downloads(replica.store, neighbours, activity)

    async def build(self, lowest: int, highest: int | None) -> tuple[Record, Folder] | None:
        """The newest version in that range that can be made, if any."""
        failed: set[Item] = set()
        while route := await self._plan(lowest, highest, failed):
            if folder := await self._follow(route, failed):
                return route.target, folder
        return None

    async def _plan(
        self, lowest: int, highest: int | None, failed: set[Item], share: float = 1
    ) -> Route | None:
        own = self._replica.holdings
        if copy := self._replica.copy:  # Even a damaged one has good segments.
            own = msgspec.structs.replace(own, copies=(copy.record.version,))
        supply = Supply(own, [each.holdings for each in self._neighbours], frozenset(failed))
        history = self._store.chain.history(highest)
        return await trio.to_thread.run_sync(plan, history, lowest, supply, share)

    async def _follow(self, first: Route, failed: set[Item]) -> Folder | None:
        copies, target = self._replica.copies, first.target
        route: Route | None = first
        draft: Draft | None = None
        try:
            while route:
                try:
                    replay = await self._gather(route, draft)
                    draft = draft or await trio.to_thread.run_sync(
                        self._replica.draft, replay.layout
                    )
                    await self._fill(draft, route, replay)
                    return await trio.to_thread.run_sync(copies.settle, draft, target)
                except _UnavailableError as unavailable:
                    failed |= unavailable.items
                share = len(draft.missing) / len(draft.layout.segments) if draft else 1
                route = await self._plan(target.version, target.version, failed, share)
            return None
        finally:
            if draft:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(copies.abandon, draft)

    async def _gather(self, route: Route, draft: Draft | None) -> Replay:
        patches = await self._patches(route.steps)
        copy = self._replica.copy
        if copy and route.source is Kind.OWN_COPY:
            start, read = copy.folder.manifest, copy.folder.read
            return await trio.to_thread.run_sync(Replay, start, read, patches)

        start = await self._manifest(route)
        reader = self._store.segment_reader(start)
        replay = await trio.to_thread.run_sync(Replay, start, reader, patches)
        if route.is_remote:
            missing = draft.missing if draft else replay.layout.segments
            origins = await trio.to_thread.run_sync(replay.origins, missing)
            await self._downloads.segments(route.start.version, start, origins)
        return replay

    async def _patches(self, steps: Sequence[Record]) -> list[Patch]:
        found: dict[int, Patch] = {}

        def open_stored() -> list[Record]:
            for step in steps:
                if step.version not in found and (patch := self._store.patch(step)):
                    found[step.version] = patch
            return [step for step in steps if step.version not in found]

        if lacking := await trio.to_thread.run_sync(open_stored):
            await self._downloads.patches(lacking)
            lacking = await trio.to_thread.run_sync(open_stored)
            await self._take_stock()  # Neighbours can have them while they are applied here.
        if lacking:
            raise _UnavailableError(Item(Kind.PATCH, step.version) for step in lacking)
        return [found[step.version] for step in steps]

    async def _manifest(self, route: Route) -> Manifest:
        read = partial(trio.to_thread.run_sync, self._store.manifest, route.start)
        if not (manifest := await read()) and route.is_remote:
            await self._downloads.manifest(route.start)
            manifest = await read()
        if not manifest:
            raise _UnavailableError([Item(route.source, route.start.version)])
        return manifest

    async def _fill(self, draft: Draft, route: Route, replay: Replay) -> None:
        activity = f"Building version {route.target.version}"
        await self._activity.run(activity, partial(draft.fill, replay.make))
        if draft.missing:
            if route.source is Kind.OWN_COPY and self._replica.current:
                self._replica.doubt()
                await self._activity.run("Checking the weights", self._replica.inspect)
            await self._take_stock()
            raise _UnavailableError([Item(route.source, route.start.version)])
        if route.is_remote:
            await trio.to_thread.run_sync(self._store.keep_if_whole, route.start, replay.start)

    async def _take_stock(self) -> None:
        await trio.to_thread.run_sync(self._replica.take_stock)
        self._changes.notify()
