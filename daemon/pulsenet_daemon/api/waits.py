"""Wait for this node, or for the fleet, to have a version."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from pulsenet._errors import WaitTimeoutError
from pulsenet._format.control import Reached, Wait
from pulsenet_daemon.mesh.roster import status_of
from pulsenet_daemon.status.fleet import shortfall

if TYPE_CHECKING:
    from pulsenet_daemon.node import Node

Obstacle = Callable[[], str | None]  # What still stands in the way, in words for a timeout.


async def wait(node: "Node", request: Wait) -> Reached:
    """Give the version that this node has, or for the fleet, the one that was waited for."""
    for_fleet = request.fleet is not None or request.min_peers is not None
    target = request.version

    def obstacle() -> str | None:
        nonlocal target
        # The head is read once, or a trainer faster than this node would never let it return.
        target = target or (node.heads.newest if node.has_asked_around else None)
        if target is None:
            return "No version is known yet. " + (node.condition()[1] or "")
        if request.ready and (unready := unreadiness(node)):
            return unready
        if for_fleet:
            return _fleet_shortfall(node, target, request)
        is_lag_allowed = request.ready and request.version is None
        return None if is_lag_allowed else lack(node, node.had, target)

    await until_clear(node, obstacle, request.timeout)
    version = (target if for_fleet else node.had) or 0
    doubt = _unconfirmed(node) if request.version is None else None
    return Reached(version, [f"This may not be the newest version. {doubt}"] if doubt else [])


def unreadiness(node: "Node") -> str | None:
    """Why the node is not ready, if it is not."""
    oldest = max((node.heads.newest or 1) - node.settings.max_lag, 1)
    return _unconfirmed(node) or lack(node, node.had, oldest)


async def until_clear(node: "Node", obstacle: Obstacle, timeout: float | None) -> None:
    with trio.move_on_after(math.inf if timeout is None else timeout):
        await node.fleet.changes.until(lambda: obstacle() is None)
    if found := obstacle():
        raise WaitTimeoutError(f"Timed out. {found}".strip())


def lack(node: "Node", had: int | None, version: int) -> str | None:
    if had and had >= version:
        return None
    state, reason = node.condition()
    if state == "current":
        reason = reason or "Nothing newer is published yet."
    has = f"version {had}, not {version}" if had else "no version"
    verb = "has" if had == node.verified else "serves"
    return f"This node {verb} {has}, and is {state}. {reason or ''}".strip()


def _unconfirmed(node: "Node") -> str | None:
    if not node.is_trainer and not any(node.neighbours):
        return f"No neighbour has confirmed the head. {node.condition()[1]}"
    return node.conflict


def _fleet_shortfall(node: "Node", version: int, request: Wait) -> str | None:
    node.fleet.watch()
    if not (node.is_trainer or any(node.neighbours)):
        return f"This node cannot see the fleet. {node.condition()[1]}"
    if not node.fleet.has_gathered:
        return "The fleet is still being counted."
    members = status_of(node.member(), time.time()), *node.fleet.statuses()
    fleet = [member for member in members if member.role == "inference"]
    return shortfall(fleet, version, request.fleet, request.min_peers)
