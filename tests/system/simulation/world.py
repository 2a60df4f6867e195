"""A trainer and its peers, with the handles by which events disturb them."""

import trio

from checkpoints import Run
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import open_all
from pulsenet._format import control
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL
from pulsenet_daemon.tasks import Changes
from system.node.cluster import Cluster
from system.simulation.disk import Disk, contents
from system.simulation.host import Host
from system.simulation.threads import Threads

TENSOR_SIZES = 4000, 2000, 500


class World(Cluster):
    def __init__(self, folder, nursery, chance, clock, trace):
        super().__init__(folder, nursery)
        self.chance, self.clock, self.trace, self.disk = chance, clock, trace, Disk(chance)
        self.threads = Threads(chance.getrandbits(32))
        self.run = Run(folder / "run", TENSOR_SIZES, seed=chance.getrandbits(32))
        self.offered = {}  # Checkpoints by step. A publish that fails may still have signed one.
        self.files_on_offer = 0  # Opened by the schedule, for publishes that wait their turn.
        choices = {"anchor_every": chance.choice([None, 2, 3]), "recover": chance.random() < 0.3}
        self.hosts = [Host(self, "trainer", key_file=folder / "channel.key", **choices)]
        self.is_trainer_replaced, self.after_vacating = False, lambda host, node: None
        self.hosts += [Host(self, f"peer-{number}") for number in range(chance.choice([2, 3]))]
        self.lies, self.delays, self.bottlenecks = {}, {}, {}  # By the host's name.
        self.fetches = {host.name: Changes() for host in self.hosts}
        self.network.tamper, self.network.path = self._carry, self._path

    def any_host(self, among=slice(None)):
        host = self.chance.choice(self.hosts[among])
        self.trace.note(f"  on {host.name}")
        return host

    def any_peer(self):
        return self.any_host(slice(1, None))

    def duration(self):
        """Mostly brief, since idle time costs, but now and then past every timeout of a node."""
        longest = self.chance.choices([0.3, 3, 15, 60], weights=[30, 60, 8, 2])[0]
        return self.chance.uniform(longest / 3, longest)

    async def a_while(self):
        await trio.sleep(self.duration())

    async def offer(self):
        checkpoint = self.run.step()
        step = self.run.steps
        self.offered[step] = contents(checkpoint)
        with open_all(select(checkpoint).files) as descriptors:
            request = control.Publish(list(descriptors), step, {})
            self.files_on_offer += len(descriptors)
            try:
                return await self.hosts[0].ask(request, descriptors)
            finally:
                self.files_on_offer -= len(descriptors)

    async def recover(self):
        await self.hosts[0].ask(control.Recover())
        await self.offer()

    def _carry(self, sender, receiver, protocol, message):
        if lie := self.lies.get(sender):
            message = lie(protocol, message)
        if protocol == FETCH_PROTOCOL:
            self.fetches[receiver].notify()
        self.trace.absorb(f"{sender} {receiver} {protocol}", message or b"")
        return message

    def _path(self, *ends):
        delay = sum(self.delays.get(end, 0) for end in ends)
        return delay, [self.bottlenecks[end] for end in ends if end in self.bottlenecks]
