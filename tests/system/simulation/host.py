"""One machine: its folders, the node that runs on it for now, and what was done to it."""

import shutil
from contextlib import asynccontextmanager, suppress

import trio

from pulsenet import PulsenetError
from system.node.cluster import ask, vacate


class Host:
    def __init__(self, cluster, name, **settings):
        self.cluster, self.name, self.settings = cluster, name, settings
        self.folder = cluster.folder / name
        self.node, self._calls, self._switch = None, set(), trio.StrictFIFOLock()
        self.was_short_of_disk = False
        self.unlimited = set()  # The versions that it built before its disk limit was set.
        self._forget()

    def wipe(self):
        shutil.rmtree(self.folder)
        self._forget()

    def _forget(self):
        self.version = self.head = 0  # The highest so far.
        self.copies = []  # Every folder that it has handed out.
        self.damaged = {}  # Files and copies, each with whether it was done silently.

    async def start(self):
        start = self.cluster.trainer if self.name == "trainer" else self.cluster.peer
        self.node = await start(self.name, spares_disk=True, **self.settings)

    @asynccontextmanager
    async def stopped(self):
        async with self._switch:
            node, self.node = self.node, None
            for call in self._calls:
                call.cancel()
            await self.cluster.stop(node)
            while self._calls:
                await trio.sleep(0.01)
            node.replica.copies.annex.release()  # A call may have claimed it again.
            if self.cluster.chance.random() < 0.4:
                vacate(node)
                self.cluster.after_vacating(self, node)
            yield
            await self.start()

    async def ask(self, request, descriptors=None):
        """None if the node refuses, is down, or stops meanwhile."""
        if self.node:
            with trio.CancelScope() as call, suppress(PulsenetError):
                self._calls.add(call)
                try:
                    return await ask(self.node, request, descriptors)
                finally:
                    self._calls.remove(call)
        return None
