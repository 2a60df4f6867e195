"""Every point of failure in a scenario, by kind."""

from functools import cache

from system.crashes import crashing, refusing
from system.crashes.recording import Recording
from system.crashes.scenarios import SCENARIOS

KINDS = {
    **dict.fromkeys(crashing.KILLS | crashing.POWER_LOSSES, crashing.crashes),
    "kill+power": crashing.double_crashes,
    **dict.fromkeys(refusing.ERRORS, refusing.refusals),
}


@cache
def recording(name):
    return Recording(SCENARIOS[name])


def points(name, kind, seed):
    """Checks that raise if a promise is broken, by the number of mutations that went before."""
    return dict(sorted(KINDS[kind](recording(name), kind, seed).items()))
