"""A trainer and its peers, each with a data folder, that can be stopped and started."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import trio

from checkpoints import Run, files_of
from memory_network import Bottleneck, MemoryNetwork
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import open_all
from pulsenet._format import control
from pulsenet._format.ticket import decode_ticket
from pulsenet._store import home
from pulsenet._store.memory import Annex
from pulsenet._views.base import open_base
from pulsenet_daemon.node import Node
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.tasks import explained
from pulsenet_daemon.trainer import keyfile


@contextmanager
def timeless():
    """Blocking work runs inline, so that no time passes on a mock clock while it does."""

    async def run_inline(work, *arguments, limiter=None, abandon_on_cancel=False):
        await trio.lowlevel.checkpoint()
        return work(*arguments)

    with (
        mock.patch.object(trio.to_thread, "run_sync", run_inline),
        mock.patch.object(trio.from_thread, "check_cancelled", lambda: None),
        mock.patch("pulsenet._store.link.Link.let_loads_finish", lambda *_: None),
        mock.patch("os.fsync", lambda descriptor: None),
    ):
        yield


class Cluster:
    def __init__(self, folder, nursery):
        self.folder, self.nursery = folder, nursery
        self.network, self.run = MemoryNetwork(), Run(folder / "run")
        self.published, self.ticket, self._stops = {}, None, {}

    async def trainer(self, name="trainer", **settings):
        identity = keyfile.trainer_identity(self.folder / name, settings.get("key_file"))
        node = await self._start(name, "trainer", identity, **settings)
        self.ticket = self.ticket or await invite(node)
        return node

    async def peer(self, name="peer", ticket=None, role="inference", **settings):
        identity = home.peer_identity(self.folder / name, ticket or self.ticket)
        return await self._start(name, role, identity, **settings)

    async def peers(self, count, **settings):
        return [await self.peer(f"peer-{number}", **settings) for number in range(count)]

    def shape(self, bytes_per_second, delay=0.01, site_of=lambda name: name):
        """Give each site a link of that rate each way. Inside a site there is no limit or delay."""
        up, down = (defaultdict(lambda: Bottleneck(bytes_per_second)) for _ in "ud")

        def path(sender, receiver):
            here, there = site_of(sender), site_of(receiver)
            return (0, []) if here == there else (delay, [up[here], down[there]])

        self.network.path = path
        return up, down

    async def stop(self, node, cleanly=False):
        scope, stopped = self._stops.pop(node)
        scope.cancel()
        await stopped.wait()
        if cleanly:
            vacate(node)

    async def publish(self, trainer, steps=1, folder=None, step=None, pause=0.1):
        for _ in range(steps):
            checkpoint = folder or self.run.step()
            with open_all(select(checkpoint).files) as descriptors:
                request = control.Publish(list(descriptors), step, {})
                record = (await ask(trainer, request, descriptors)).record
            self.published[record.version] = files_of(checkpoint)
            await trio.sleep(pause)
        return record

    async def expect(self, node, version=None, seconds=5):
        """The node reaches a version, by default the last, with exactly the published bytes."""
        version = version or max(self.published)
        await wait(node, version, timeout=seconds)
        status = node.status()
        assert status.version == version
        assert files_of(status.path) == self.published[version]
        assert str((node.settings.weights_dir / "current").resolve()) == status.path

    async def _start(self, name, role, identity, via=(), **choices):
        data = self.folder / name
        (data / "weights").mkdir(parents=True, exist_ok=True)
        keyfile.save_identity(data, choices.get("key_file"), identity)
        peers = tuple(f"/memory/{other}/p2p/{other}" for other in via)
        settings = Settings(
            role=role,
            name=name,
            data_dir=data,
            weights_dir=data / "weights",
            peers=peers,
            **choices,
        )
        node = Node(settings, identity, name)
        scope, stopped = self._stops[node] = trio.CancelScope(), trio.Event()

        async def run(task_status):
            with scope, open_base(settings.base, settings.include) as base, ExitStack() as process:
                process.callback(node.replica.copies.annex.release)
                if base:
                    node.trainer.base = base
                async with self.network.open(name, node) as node.mesh.transport:
                    task_status.started()
                    await node.run()
            stopped.set()

        await self.nursery.start(run)
        return node


def vacate(node):
    """Do what a stopped node's process does last, unless it is killed."""
    node.replica.copies.annex = Annex(node.settings.weights_dir)
    node.vacate()


async def ask(node, request, descriptors=None, tell=lambda note: None):
    with explained(), ExitStack() as held:
        return await node.handlers.respond(request, descriptors or {}, held, tell)


async def invite(trainer, name=None, seconds=None):
    return decode_ticket((await ask(trainer, control.Invite(name, seconds))).ticket)


async def wait(node, version=None, fleet=None, min_peers=None, ready=False, timeout=5):
    return (await ask(node, control.Wait(version, fleet, min_peers, ready, timeout))).version
