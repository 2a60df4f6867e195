"""The cheapest way, in bytes to download, from what is at hand to the newest version in reach.

Following the head, catching up, joining and repairing are all the same question.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from pulsenet._format.record import Record
from pulsenet._format.wire import Holdings


class Kind(Enum):
    OWN_COPY = auto()
    OWN_ANCHOR = auto()
    REMOTE_ANCHOR = auto()
    REMOTE_COPY = auto()
    PATCH = auto()


# What starting from each kind downloads, as a share of the dense size. A neighbour's copy packs
# as small as an anchor does, but it is gone after a step, so it is the last resort.
_DOWNLOAD = {Kind.OWN_COPY: 0, Kind.OWN_ANCHOR: 0, Kind.REMOTE_ANCHOR: 0.67, Kind.REMOTE_COPY: 1}


class Item(NamedTuple):
    kind: Kind
    version: int


class Route(NamedTuple):
    source: Kind
    start: Record
    steps: tuple[Record, ...]  # Oldest first. Each has a patch.

    @property
    def target(self) -> Record:
        return self.steps[-1] if self.steps else self.start

    @property
    def is_remote(self) -> bool:
        return self.source in (Kind.REMOTE_ANCHOR, Kind.REMOTE_COPY)


@dataclass(frozen=True)
class Supply:
    own: Holdings
    neighbours: Sequence[Holdings]
    failed: Set[Item] = frozenset()

    def starts(self) -> set[Item]:
        found = {Item(Kind.OWN_COPY, version) for version in self.own.copies}
        found |= {Item(Kind.OWN_ANCHOR, version) for version in self.own.anchors}
        for neighbour in self.neighbours:
            found |= {Item(Kind.REMOTE_ANCHOR, version) for version in neighbour.anchors}
            found |= {Item(Kind.REMOTE_COPY, version) for version in neighbour.copies}
        return found - self.failed

    def patch_cost(self, record: Record) -> int | None:
        """None if the patch is not to be had."""
        if record.patch is None or Item(Kind.PATCH, record.version) in self.failed:
            return None
        if has_patch(self.own, record.version):
            return 0
        offered = any(has_patch(neighbour, record.version) for neighbour in self.neighbours)
        return record.patch.stored_size if offered else None


def has_patch(holdings: Holdings, version: int) -> bool:
    return any(first <= version <= last for first, last in holdings.patches)


def has_whole(holdings: Holdings, version: int) -> bool:
    return version in holdings.anchors or version in holdings.copies


def plan(history: Iterable[Record], lowest: int, supply: Supply, share: float = 1) -> Route | None:
    """Reach the newest version that can be reached, if that is `lowest` or later.

    `history` runs from the head backwards, and is read no further than it must be. `share` is the
    part of the weights that is still wanted.
    """
    starts = supply.starts()
    if not starts:
        return None
    oldest = min(start.version for start in starts)
    records = iter(history)
    for target in records:
        if target.version < max(lowest, oldest):
            break
        # A search that fails has used up every version that leads to this target, and has shown
        # that none of those can be reached either. So the next one goes on from where it stopped.
        if route := _cheapest(target, records, starts, supply, share):
            return route
    return None


def _cheapest(
    target: Record, ancestors: Iterator[Record], starts: set[Item], supply: Supply, share: float
) -> Route | None:
    best, lowest_cost = None, float("inf")
    steps: list[Record] = []
    patch_costs = 0
    record: Record | None = target
    while record and patch_costs < lowest_cost:
        for kind, download in _DOWNLOAD.items():
            cost = patch_costs + download * share * record.dense_bytes
            if Item(kind, record.version) in starts and cost < lowest_cost:
                best, lowest_cost = Route(kind, record, tuple(reversed(steps))), cost
        patch_cost = supply.patch_cost(record)
        if patch_cost is None:
            break
        patch_costs += patch_cost
        steps.append(record)
        record = next(ancestors, None)
    return best
