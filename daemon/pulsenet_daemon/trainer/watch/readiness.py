"""Which checkpoints in a watched folder are new, and when one may be taken as whole.

Times are those of the files, in nanoseconds, and are only compared with each other.
"""

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from pulsenet._format.record import Record

LABEL = "pulsenet.watch"
QUIET_SECONDS = 2  # Without a marker, a checkpoint must stay as it is for this long.
SUSPECT_SECONDS = 10  # And for this long if it looks unusual.

_MARK = re.compile(r"(?P<saved>-?\d{1,20})(/(?P<highest>\d{1,19}))?")
_RECORDS_SEARCHED = 1000
VOUCH = "If it is whole, run `touch STABLE` in it."


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """One folder, at one look."""

    step: int | None  # From its name. Without one, it is a folder that is written over.
    names: frozenset[str]  # Of the files that would be published.
    weights: Mapping[str, int]  # When each file of weights was saved.
    shards: tuple[int, ...] = ()  # The same for those that are numbered as one series, in order.
    index: int | None = None
    marker: int | None = None  # The file that trainers write last.
    is_sealed: bool = False  # Nothing has been written since the marker.
    otherwise: int = 0  # Without weights, when anything was saved.

    @property
    def saved(self) -> int:
        return max(self.weights.values(), default=self.otherwise)

    @property
    def is_vouched(self) -> bool:
        """Whether the trainer has marked these weights as done."""
        return self.marker is not None and self.marker >= self.saved

    @property
    def order(self) -> tuple[int, int]:
        """The sort key. Time comes first, since a run may be resumed from an earlier step."""
        return self.saved, self.step or 0


class Mark(NamedTuple):
    """How far the watch has come. It is signed with each version, so no crash can lose it."""

    saved: int
    highest: int | None  # Of the steps saved by then. A higher one is new, whatever the clock says.

    @property
    def label(self) -> str:
        return f"{self.saved}" if self.highest is None else f"{self.saved}/{self.highest}"


class Patience(NamedTuple):
    seconds: float  # That the folder must stay as it is.
    objection: str | None = None  # Why no time is enough.


def users_labels(labels: Mapping[str, str]) -> list[str]:
    """The labels to show, without the watch's own, which tells a person nothing."""
    return [f"{key}={value}" for key, value in labels.items() if key != LABEL]


def mark_of(records: Iterable[Record]) -> Mark | None:
    """The mark of the records, newest first. A rollback or recovery repeats an older label."""
    marks = []
    for record in islice(records, _RECORDS_SEARCHED):
        if found := _MARK.fullmatch(record.labels.get(LABEL, "")):
            highest = found["highest"]
            marks.append(Mark(int(found["saved"]), None if highest is None else int(highest)))
            if record.restores is None:
                break
        elif record.step is not None and record.restores is None:  # It was published by hand.
            marks.append(Mark(record.time * 1_000_000, record.step))
    steps = (mark.highest for mark in marks if mark.highest is not None)
    return Mark(max(mark.saved for mark in marks), max(steps, default=None)) if marks else None


def mark_after(taken: Sighting, seen: Iterable[Sighting], mark: Mark | None) -> Mark:
    saved = max(taken.saved, mark.saved) if mark else taken.saved
    passed = (each for each in seen if each.order <= taken.order or not is_new(each, mark))
    return Mark(saved, max((each.step for each in passed if each.step is not None), default=None))


def is_new(sighting: Sighting, mark: Mark | None) -> bool:
    return not mark or sighting.saved > mark.saved or _is_new_step(sighting, mark)


def patience(
    sighting: Sighting,
    seen: Sequence[Sighting],
    taken: Sighting | None,
    mark: Mark | None,
    supplied: Iterable[str],
    published: Container[str] = (),
) -> Patience:
    """How long to wait.

    `taken` was published last, the base adds the `supplied` files, and the newest version has the
    files `published`.
    """
    others = _other_saves(sighting, seen, None if _completes(sighting, mark, published) else mark)
    is_partly_old = any(_spans(sighting, time) for time in others)
    if sighting.is_sealed:
        return Patience(SUSPECT_SECONDS if is_partly_old else 0)
    # A copy may bring the marker first, with its time.
    if sighting.is_vouched and not is_partly_old:
        return Patience(QUIET_SECONDS)
    earlier = (each for each in seen if each.order < sighting.order and each.weights)
    before = max(earlier, key=lambda each: each.order, default=taken)
    if sighting.marker is None and before and before.marker is not None:
        return _never("lacks the trainer_state.json or STABLE that the one before it has")
    if any(name.startswith(("tmp-", "tmp_")) for name in sighting.names):
        return _never("has files with temporary names")  # As prime-rl's ranks write them.
    is_out_of_order = _is_out_of_order(sighting)
    is_one_burst = (
        sighting.saved - min(sighting.weights.values(), default=0) <= QUIET_SECONDS * 10**9
    )
    if is_partly_old or (is_out_of_order and not is_one_burst):
        return _never("may have shards of two different steps")
    lacks_files = (before.names if before else {"config.json"}) - {*sighting.names, *supplied}
    is_unusual = is_out_of_order or lacks_files or sighting.marker is not None
    return Patience(SUSPECT_SECONDS if is_unusual else QUIET_SECONDS)


def _never(fault: str) -> Patience:
    return Patience(math.inf, f"It {fault}, so it seems half written. {VOUCH}")


def _is_new_step(sighting: Sighting, mark: Mark) -> bool:
    return sighting.step is not None and mark.highest is not None and sighting.step > mark.highest


def _completes(sighting: Sighting, mark: Mark | None, published: Container[str]) -> bool:
    """Whether it is the checkpoint that was taken last, with nothing rewritten and files added."""
    if not mark or mark.saved not in sighting.weights.values():
        return False
    return all(
        (time <= mark.saved) == (name in published) for name, time in sighting.weights.items()
    )


def _other_saves(sighting: Sighting, seen: Sequence[Sighting], mark: Mark | None) -> list[int]:
    """Times that cannot fall inside the saving of one checkpoint."""
    step = sighting.step or 0
    later_steps = [each.saved for each in seen if each.weights and (each.step or 0) > step]
    return later_steps + ([mark.saved] if mark and not _is_new_step(sighting, mark) else [])


def _spans(sighting: Sighting, time: int | None) -> bool:
    return (
        time is not None
        and min(sighting.weights.values(), default=time + 1) <= time < sighting.saved
    )


def _is_out_of_order(sighting: Sighting) -> bool:
    """Whether the times are out of order, as halfway through an overwrite, or after a copy."""
    if _spans(sighting, sighting.marker):
        return True
    if sighting.step is not None:  # Ranks and downloads fill a new folder in any order.
        return False
    if sighting.index is not None and sighting.index >= sighting.saved:
        return False
    return _spans(sighting, sighting.index) or list(sighting.shards) != sorted(sighting.shards)
