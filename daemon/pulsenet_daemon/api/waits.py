"""Wait for this node, or for the fleet, to have a version."""

import math
import time
from collections.abc import Callable

import trio

from pulsenet._errors import WaitTimeoutError
from pulsenet._format.control import Reached, Wait
from pulsenet_daemon.mesh.roster import Roster, status_of
from pulsenet_daemon.status.fleet import shortfall
from pulsenet_daemon.status.health import Health
from pulsenet_daemon.tasks import Changes

Obstacle = Callable[[], str | None]  # What still stands in the way, in words for a timeout.


async def wait(health: Health, roster: Roster, request: Wait) -> Reached:
    """Wait, and return the version that this node has, or that the fleet was to have."""
    for_fleet = request.fleet is not None or request.min_peers is not None
    target = request.version

    def obstacle() -> str | None:
        nonlocal target
        # The head is read once, or a trainer faster than this node would never let it return.
        target = target or (health.heads.newest if health.has_asked_around else None)
        if target is None:
            return "No version is known yet. " + (health.condition()[1] or "")
        if request.ready and (unready := health.unreadiness()):
            return unready
        if for_fleet:
            return _fleet_shortfall(health, roster, target, request)
        is_lag_allowed = request.ready and request.version is None
        return None if is_lag_allowed else health.lack(health.had, target)

    await until_clear(roster.changes, obstacle, request.timeout)
    version = (target if for_fleet else health.had) or 0
    caveat = health.unconfirmed() if request.version is None else None
    return Reached(version, [f"This may not be the newest version. {caveat}"] if caveat else [])


async def until_clear(changes: Changes, obstacle: Obstacle, timeout: float | None) -> None:
    with trio.move_on_after(math.inf if timeout is None else timeout):
        await changes.until(lambda: obstacle() is None)
    if found := obstacle():
        raise WaitTimeoutError(f"Timed out. {found}".strip())


def _fleet_shortfall(health: Health, roster: Roster, version: int, request: Wait) -> str | None:
    roster.watch()
    if not health.is_in_touch:
        return f"This node cannot see the fleet. {health.condition()[1]}"
    if not roster.has_gathered:
        return "The fleet is still being counted."
    members = status_of(roster.own(), time.time()), *roster.statuses()
    fleet = [member for member in members if member.role == "inference"]
    return shortfall(fleet, version, request.fleet, request.min_peers)
