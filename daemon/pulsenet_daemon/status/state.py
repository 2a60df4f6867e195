"""A node's state, and the reason and remedy that go with it."""

from dataclasses import dataclass

from pulsenet._format.control import Progress
from pulsenet._format.wire import GRACE_SECONDS, State

_NOTHING_YET = "Nothing is published yet. Run `pulsenet publish` on the trainer."
_NO_PAST = (
    "The channel is taken over, and no member has shown a version. If the fleet is up, give a "
    "member's address with --peer. Otherwise the next publish is sent whole."
)
_TRAINER_LOST = (
    "The trainer has gone silent without stopping, so a newer version may exist. Check that it "
    "runs, and that some member reaches it."
)


@dataclass(frozen=True, kw_only=True)
class Facts:
    is_trainer: bool
    head: int | None
    version: int | None
    damaged: bool = False
    fault: str | None = None  # An error on this host, or a fork.
    is_unserved: bool = False  # It has an engine, which does not have `version`.
    idle_seconds: float = 0  # Since it last found no way forward.
    neighbours: int = 0
    dial_error: str | None = None
    trainer: str | None = None  # As its heartbeat shows it to a peer.
    is_taken_over: bool = False  # A trainer whose channel has a past that it has not found.
    last_linked: int | None = None  # The newest version whose descent has been checked.
    awaited: int | None = None  # On a trainer, the version that its recovery could not get,
    passed_over: int | None = None  # or that turned up after it.


def condition(facts: Facts) -> tuple[State, str | None]:
    alone = None if facts.neighbours or facts.is_trainer else _no_neighbour(facts.dial_error)
    trouble = f"Version {facts.version} is damaged here. " if facts.damaged else ""
    if facts.fault:
        return "stuck", trouble + facts.fault
    if facts.awaited and (facts.head is None or facts.version == facts.head):
        return "current" if facts.head and not facts.damaged else "waiting", _awaited(facts.awaited)
    if facts.head is None:
        return "waiting", alone or (_NO_PAST if facts.is_taken_over else _NOTHING_YET)
    if facts.version == facts.head and not facts.damaged:
        if facts.is_unserved:
            return "syncing", f"The engine is switching to version {facts.version}."
        if facts.passed_over:
            return "current", _passed_over(facts.passed_over)
        if alone and facts.trainer == "stopped":
            return "current", "The trainer has been stopped, and no other node is in touch."
        return "current", alone or (_TRAINER_LOST if facts.trainer == "lost" else None)
    if facts.idle_seconds >= GRACE_SECONDS:
        lack = _unlinked if facts.last_linked and facts.last_linked < facts.head else _not_offered
        return "stuck", trouble + (alone or lack(facts.head))
    if facts.damaged:
        return "repairing", f"Version {facts.version} was damaged on disk, and is being rebuilt."
    return "syncing", alone


def roughly(progress: Progress | None) -> str | None:
    """The progress in quarters. The whole fleet sees it, so it should seldom change."""
    if not progress:
        return None
    quarters = 4 * progress.done // max(progress.total, 1)
    return f"{progress.activity}: {25 * quarters}% done." if quarters else f"{progress.activity}."


def _no_neighbour(dial_error: str | None) -> str:
    cause = f" ({dial_error})" if dial_error else ""
    return (
        f"No other node is in touch{cause}. Check that the trainer runs and that its port is "
        "open, or give a member's address with --peer."
    )


def _unlinked(head: int) -> str:
    return (
        f"No node in touch has the records that lead from here to version {head}. Give the "
        "trainer's address with --peer, or run `pulsenet recover` on the trainer."
    )


def _not_offered(head: int) -> str:
    return (
        f"No node in touch has what version {head} needs. Start one that has it, such as the "
        "trainer, or give its address with --peer."
    )


def _awaited(version: int) -> str:
    return (
        f"The recovery could not get the newest weights, of version {version} or later, and signs "
        "no older ones. The next publish is the recovery, and is sent whole. To spare that, start "
        "a node that has them, and run `pulsenet recover`."
    )


def _passed_over(version: int) -> str:
    return (
        f"The last recovery did not know of version {version}, and restored older weights. Run "
        "`pulsenet recover` again, or publish the next version."
    )
