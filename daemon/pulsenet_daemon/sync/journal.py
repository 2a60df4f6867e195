"""What each version has cost this node since it started: for the log, the metrics and the page."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import trio

from pulsenet._format.record import Record
from pulsenet._wording import size

log = logging.getLogger("pulsenet.node")

VERSIONS_KEPT = 100

Phase = Literal["wait", "fetch", "diff", "build", "switch"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Stopwatch:
    """The seconds that a version spends in each phase. Any thread may switch the phase."""

    def __init__(self, received_before: int) -> None:
        self.received_before = received_before
        self._now = trio.lowlevel.current_clock().current_time
        self._since, self._seconds = self._now(), dict[Phase, float]()
        self._phase: Phase = "wait"

    def enter(self, phase: Phase) -> None:
        now = self._now()
        self._seconds[self._phase] = self._seconds.get(self._phase, 0) + now - self._since
        self._phase, self._since = phase, now

    def read(self) -> dict[str, float]:
        self.enter(self._phase)
        return {phase: self._seconds[phase] for phase in PHASES if phase in self._seconds}


class Entry(NamedTuple):
    version: int
    phases: dict[str, float]  # Seconds.


class Journal:
    def __init__(self, received: Callable[[], int]) -> None:
        self._received = received
        self.entries = deque[Entry](maxlen=VERSIONS_KEPT)
        self.versions = 0
        self.seconds = dict.fromkeys(map(str, PHASES), 0.0)
        self.bytes_saved = 0

    def start(self) -> Stopwatch:
        return Stopwatch(self._received())

    def note_verified(self, record: Record, stopwatch: Stopwatch) -> None:
        received = self._received() - stopwatch.received_before
        self._note(record, stopwatch, "verified", received, "received")

    def note_published(self, record: Record, stopwatch: Stopwatch) -> None:
        verb = "published, as a recovery" if record.is_recovery else "published"
        bound = " at most" if record.is_recovery else ""  # Most peers have those weights already.
        self._note(record, stopwatch, verb, record.patch_bytes, "for peers to fetch" + bound)

    def _note(self, record: Record, stopwatch: Stopwatch, verb: str, cost: int, how: str) -> None:
        phases = stopwatch.read()
        total = sum(phases.values())
        if not self.entries or record.version > self.entries[-1].version:  # Or it is a repair.
            self.entries.append(Entry(record.version, phases))
            self.versions += 1
            self.bytes_saved += max(record.dense_bytes - cost, 0)
            for phase, seconds in phases.items():
                self.seconds[phase] += seconds
        figures = {
            "version": record.version,
            "step": record.step,
            "hash": record.state.hex(),
            "bytes": cost,
            "dense_bytes": record.dense_bytes,
            "seconds": round(total, 4),
            **{f"{phase}_seconds": round(seconds, 4) for phase, seconds in phases.items()},
        }
        step = "" if record.step is None else f"step {record.step}, "
        split = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in phases.items())
        text = f"{step}{size(cost)} {how}, {total:.2f} s ({split})"
        log.info("Version %d is %s: %s.", record.version, verb, text, extra={"figures": figures})
