"""Whether enough of the fleet has a version, and who lacks it."""

from collections.abc import Sequence

from pulsenet._format.control import OUT_OF_TOUCH, PeerStatus

_MOST_NAMED = 10


def shortfall(
    fleet: Sequence[PeerStatus], version: int, share: float | None, min_peers: int | None
) -> str | None:
    """Who lacks the version, or None if that share of the fleet and that many peers have it."""
    if not fleet:
        return "No inference peer is in touch. Start one with `pulsenet join`."
    laggards = [peer for peer in fleet if (had(peer) or 0) < version]
    have = len(fleet) - len(laggards)
    if have / len(fleet) >= (share or 0) and have >= (min_peers or 1):
        return None
    lines = [f"{have} of the {len(fleet)} inference peers have version {version}."]
    if len(fleet) < (min_peers or 1):
        lines.append(f"At least {min_peers} are wanted. Start more with `pulsenet join`.")
    lines += map(_describe, laggards[:_MOST_NAMED])
    if others := len(laggards[_MOST_NAMED:]):
        lines.append(f"{others} more lag. `pulsenet status` lists them.")
    return " ".join(lines)


def had(peer: PeerStatus) -> int | None:
    return peer.serving if peer.has_engine else peer.version


def shown_state(peer: PeerStatus) -> str:
    """A member's state, or "offline" for one that has gone, whose last state would mislead."""
    return "offline" if peer.reason == OUT_OF_TOUCH else peer.state


def _describe(peer: PeerStatus) -> str:
    has = f"version {had(peer)}" if had(peer) else "no version"
    verb = "serves" if peer.has_engine else "has"
    return f"{peer.name} {verb} {has}. {peer.reason or ''}".strip()
