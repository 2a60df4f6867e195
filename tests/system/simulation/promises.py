"""The six promises, judged by plain bytes and counts, with none of pulsenet's hashes."""

import math
from collections import Counter
from pathlib import Path

import trio

from system.simulation.disk import bytes_in, contents, link_in, open_descriptors

CONVERGENCE_SECONDS = 90
LONGEST_SECONDS = 600  # Of a schedule.
UNEXPLAINED_SECONDS = 30
MODELS_ON_DISK = 10  # For each node, and one more for each reader.
TASKS_PER_LINK_END, TASKS_PER_NODE, STREAMS_PER_LINK_END = 20, 30, 8
DESCRIPTORS_PER_NODE = 8
JOBS = 20_000  # In a schedule. It ends a loop in which no time passes.


class Promises:
    def __init__(self, world):
        self.world, self.records, self.readers = world, {}, Counter()
        self.forks_after = math.inf  # The version of the oldest backup that was restored.
        self.noted = 0  # The version beside the key when the trainer was last replaced.
        self._signed, self._seen, self._quiet_since, self._jobs = [], {}, {}, 0
        self._descriptors = open_descriptors()
        world.after_vacating = self._check_node

    def require(self, promise, holds, otherwise):
        if not holds:
            self.world.trace.fail(f"promise {promise}: {otherwise}")

    def may_fork(self, version):
        return version > self.forks_after

    def can_wipe(self, host):
        return not self.readers[host] and host.folder not in self.world.disk.writes_left

    def after_job(self):
        self._jobs += 1
        self.require(5, self._jobs < JOBS, "the nodes never rest")
        for host in self.world.hosts:
            if host.node:
                self._check_node(host, host.node)

    async def watch(self):
        while True:
            await trio.sleep(1)
            self.require(4, trio.current_time() < LONGEST_SECONDS, "a command never returns")
            self._check_bounds()
            for host in self.world.hosts:
                self._check_reason(host)

    def check_located(self, host, path, record):
        if not host.damaged.get(path):  # Silent damage shows only when the copy is next hashed.
            self._check_bytes(path, record)

    def check_held(self, host, path, is_same):
        self.require(3, is_same or path in host.damaged, f"{path} changed under its reader")

    async def converge(self, is_scrubbed):
        """Or name what the schedule has destroyed everywhere.

        With `is_scrubbed`, silent damage must be gone too, which takes long.
        """
        deadline = trio.current_time() + CONVERGENCE_SECONDS
        while behind := [h for h in self.world.hosts if not self._is_at_head(h, is_scrubbed)]:
            if self.world.is_trainer_replaced and self._asks_to_recover():
                await self.world.recover()
            if not any(map(self._holds_head, self.world.hosts)):
                return "the head's weights"
            if self._is_a_record_lost(after=min(host.head for host in behind)):
                return "a record"
            status = behind[0].node.status()
            told = f"{status.name} stays {status.state} at {status.version}: {status.reason}"
            self.require(4, trio.current_time() < deadline, told)
            await trio.sleep(0.5)
        for host in self.world.hosts:
            self._check_disk(host)
        return None

    def check_nothing_is_left_open(self):
        self.require(5, open_descriptors() <= self._descriptors, "a descriptor outlives the nodes")

    def _check_node(self, host, node):
        copy = node.replica.current
        if self._is_new(host, "head", (node, head := node.replica.store.chain.head)):
            self._check_head(host, head)
        if self._is_new(host, "copy", copy and (node, copy.folder.path)):
            self._check_copy(host, copy.folder.path, copy.record)
        if self._is_new(host, "link", name := link_in(host.folder)):
            self._check_link(host, host.folder / "weights" / name)

    def _is_new(self, host, kind, value):
        before, self._seen[host, kind] = self._seen.get((host, kind)), value
        return value and value != before

    def _check_head(self, host, head):
        version = head.version if head else 0
        # No node can keep a head whose record was destroyed under it.
        is_lost = _lost_record(host, host.head)
        self.require(2, version >= host.head or is_lost, f"{host.name}'s head fell to {version}")
        if head and head.record.is_recovery and not (is_lost or self.may_fork(version)):
            known = max(host.head, 0 if version in self.records else self.noted)
            restored = self._origin(head.record.restores or version)
            told = f"{host.name} knew of version {known}, and a recovery takes it to {restored}"
            self.require(2, restored >= self._origin(known) or self._is_same(head, known), told)
        host.head = version
        if head:
            is_only = self.records.setdefault(version, head).encoded == head.encoded
            self.require(2, is_only or self.may_fork(version), f"version {version} has two records")
            self._signed.append(head.record)

    def _origin(self, version):
        """The version under which these weights were published, before any recovery."""
        record = self.records[version].record if version in self.records else None
        is_restored = record and record.is_recovery and record.restores
        return self._origin(record.restores) if is_restored else version

    def _is_same(self, signed, version):
        return version in self.records and self.records[version].record.step == signed.record.step

    def _check_copy(self, host, path, record):
        version = record.version
        self.world.trace.note(f"  {host.name} hands out {path.name}")
        self.require(2, version >= host.version, f"{host.name} went back to version {version}")
        host.version = version
        is_new = path not in host.copies and version not in host.unlimited
        if is_new and (limit := host.settings.get("max_disk")):
            self.require(5, bytes_in(host.folder) <= limit, f"{host.name} is over its disk limit")
        host.copies.append(path)
        self._check_bytes(path, record)
        self._check_disk(host)

    def _check_link(self, host, path):
        version, found = int(path.name[1:].partition("-")[0]), contents(path)
        steps = {record.step for record in self._signed if record.version == version}
        is_whole = any(found == self.world.offered[step] for step in steps)
        self.require(1, is_whole, f"{path} is current, and is not what was published")
        self.require(2, version >= host.version, f"`current` went back to {path}")

    def _check_bytes(self, path, record):
        self.require(2, record in self._signed, f"{path} has a record of its own")
        self.require(1, self._is_whole(path, record), f"{path} is not what was published")

    def _is_whole(self, path, record):
        return contents(path) == self.world.offered[record.step]

    def _is_at_head(self, host, is_scrubbed):
        status = host.node.status()
        if (status.state, status.version) != ("current", max(self.records)):
            return False
        path = Path(status.path)
        is_good = (host.damaged.get(path) and not is_scrubbed) or self._is_whole(path, self._head)
        return is_good and link_in(host.folder) == path.name

    def _asks_to_recover(self):
        """The one command that is allowed, and only for a trainer that has lost its folder."""
        trainer, *peers = (host.node.status().reason or "" for host in self.world.hosts)
        # If a record in between is lost, only the peer can tell that a recovery has gone back.
        return "pulsenet recover" in trainer or any("A recovery goes back" in p for p in peers)

    def _holds_head(self, host):
        """As a whole copy, or in a store that nothing has touched."""
        if not host.head == host.version == self._head.version:
            return False
        is_sound = not any(path.is_relative_to(host.folder / "store") for path in host.damaged)
        return is_sound or self._is_whole(host.copies[-1], self._head)

    def _is_a_record_lost(self, after):
        """Without it, nobody can show that the head descends from what came before."""
        hosts = self.world.hosts
        spoilt = [v for v in self.records for h in hosts if v > after and _lost_record(h, v)]
        if not spoilt:
            return False
        paths = (path for host in hosts for path in host.folder.glob("store/records/**/*"))
        stored = {path.read_bytes() for path in paths if path.is_file()}
        return any(self.records[version].encoded not in stored for version in spoilt)

    @property
    def _head(self):
        return self.records[max(self.records)].record

    def _check_disk(self, host):
        model = max(sum(map(len, files.values())) for files in self.world.offered.values())
        models = bytes_in(host.folder) / model
        is_within = models <= MODELS_ON_DISK + self.readers[host]
        self.require(5, is_within, f"{host.name} takes {models:.1f} times the model on disk")

    def _check_bounds(self):
        nodes = len(self.world.hosts)
        ends = [end for each in self.world.network.nodes.values() for end in each.links.values()]
        streams = max((sum(not each.closed for each in end.streams) for end in ends), default=0)
        tasks = trio.lowlevel.current_statistics().tasks_living
        descriptors = open_descriptors() - self._descriptors - self.world.files_on_offer
        for kind, count, bound in (
            ("link ends", len(ends), nodes * (nodes - 1)),
            ("streams on a link", streams, STREAMS_PER_LINK_END),
            ("tasks", tasks, TASKS_PER_NODE * nodes + TASKS_PER_LINK_END * len(ends)),
            ("descriptors", descriptors, DESCRIPTORS_PER_NODE * nodes),
        ):
            self.require(5, count <= bound, f"{count} {kind}, over the bound of {bound}")

    def _check_reason(self, host):
        """It is behind and knows so, or is a peer with no link. Progress counts as advancing."""
        now, mute = trio.current_time(), None
        if node := host.node:
            status = node.status()
            is_behind = status.head and (status.version != status.head or not status.path)
            is_alone = not node.mesh.transport.links and status.role != "trainer"
            if (is_behind or is_alone) and not status.reason:
                mute = node, status.version, status.progress and status.progress.done
        if self._is_new(host, "mute", mute) or not mute:
            self._quiet_since[host] = now
        is_recent = now < self._quiet_since[host] + UNEXPLAINED_SECONDS
        self.require(6, is_recent, f"{host.name} does not advance, and gives no reason")


def _lost_record(host, version):
    return any("records" in path.parts and int(path.name) == version for path in host.damaged)
