"""Look at the victim ahead of each mutation: note what it has shown, and hold it to that."""

import os
from typing import NamedTuple

from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL

_LEAST_PIECE = 512  # Smaller replies are lists and statements, which may be asked for again.
_FRAMING = 8  # A piece may have its number and its length in front.


class Past(NamedTuple):
    """What the world has seen of the victim."""

    handed_out: int = 0
    heads: tuple = ()  # Pairs of a version and its record's id. Every finished publish is here.
    finished: frozenset = frozenset()  # The pieces of all that it has said that it holds.
    published: tuple = ()
    offered: dict | None = None  # The files of the publish that began last.
    ticket: object = None


class Witness:
    def __init__(self, stage, past):
        self._stage, self._cluster = stage, stage.cluster
        self._cluster.published = dict(past.published)
        self._cluster.network.tamper = self._overhear
        self._floors = dict.fromkeys(("status", "current"), past.handed_out)
        self._heads, self._finished, self._holdings = dict(past.heads), past.finished, None
        self._offered = past.offered
        self._faults, self.fetched, self.trusts_link = [], set(), True

    @property
    def past(self):
        heads, published = tuple(self._heads.items()), tuple(self._cluster.published.items())
        handed_out = max(self._floors.values())
        return Past(handed_out, heads, self._finished, published, self._offered, self._stage.ticket)

    def offer(self, files):
        """Ahead of a publish, since one that is cut short may count all the same."""
        self.look()
        self._offered = files

    def look(self):
        """Raises nothing, since it runs inside the node, which might swallow it."""
        if "trainer" in self._stage.nodes and self._stage.head:
            self._cluster.published.setdefault(self._stage.head, self._offered)
        link = self._stage.folder / "weights" / "current"
        if self.trusts_link and link.is_symlink():
            self._judge("current", link, int(link.readlink().name[1:].partition("-")[0]))
        if not (node := self._stage.victim):
            return
        if (status := node.status()).path:
            self._judge("status", status.path, status.version)
        head = node.replica.store.chain.head
        if head and self._heads.setdefault(head.version, head.id) != head.id:
            self._faults.append(f"a second record is signed for version {head.version}")
        if self._holdings != node.replica.holdings:
            self._holdings, self._finished = node.replica.holdings, self._finished | self.fetched

    def check(self):
        assert not self._faults, self._faults[0]

    def _judge(self, outlet, path, version):
        if version < self._floors[outlet]:
            self._faults.append(f"{outlet} went back from {self._floors[outlet]} to {version}")
        if _files_of(str(path)) != self._cluster.published.get(version):
            self._faults.append(f"{outlet} hands out other bytes than version {version}")
        self._floors[outlet] = max(self._floors[outlet], version)

    def _overhear(self, sender, receiver, protocol, message):
        is_reply = (receiver, protocol) == (self._stage.scenario.victim, FETCH_PROTOCOL)
        if is_reply and len(message) >= _LEAST_PIECE and b"records" not in message[:30]:
            self.fetched.add(message[_FRAMING:])
        return message


def _files_of(folder):
    """Without pathlib, which would take a third of the sweep's time."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (f"{parent}/{name}" for name in names):
            with open(path, "rb", 0) as file:  # noqa: PTH123
                found[path[len(folder) + 1 :]] = file.read()
    return found
