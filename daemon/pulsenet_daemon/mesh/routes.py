"""A spanning tree of the links, which each node finds by distance-vector routing.

Its root is the trainer, or else the lowest peer id. It crosses as few far links as it can, and
enters each site through one host. When a root goes, the ways to it count to infinity, which is
`MOST_HOPS`, and are dropped.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pulsenet._format.wire import MOST_HOPS, Way

NEAR_SECONDS = 0.003  # A shorter round trip stays within one site.
_STUCK_HOPS = 8  # What a far link counts as for a host that cannot fetch, so that another does.


class Advert(NamedTuple):
    id: str
    way: Way
    round_trip: float


def own_way(own_id: str, is_trainer: bool) -> Way:
    return Way(not is_trainer, own_id, 0, own_id, 0)


def choose_way(
    own_id: str, adverts: Iterable[Advert], parent: str | None, is_stuck: bool = False
) -> tuple[Way, str | None]:
    """A peer's way and its parent, from the neighbours that are not its children."""

    far = _STUCK_HOPS if is_stuck else 1

    def through(advert: Advert) -> Way:
        way, is_near = advert.way, advert.round_trip < NEAR_SECONDS
        gateway, far_hops = (way.gateway, way.far_hops) if is_near else (own_id, way.far_hops + far)
        return Way(way.lacks_trainer, way.root, far_hops, gateway, way.hops + 1)

    usable = (
        advert for advert in adverts if advert.way.hops < MOST_HOPS and advert.way.root != own_id
    )
    best = min(usable, key=lambda o: (through(o), o.id != parent, o.round_trip), default=None)
    alone = own_way(own_id, is_trainer=False)
    return (through(best), best.id) if best and through(best) < alone else (alone, None)
