"""When a merged patch is worth asking the trainer for, and waiting for."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from pulsenet._format.holdings import Span
from pulsenet._format.record import Record
from pulsenet._format.wire import MergeRequest

RECORDS_SAMPLED = 32

_LEAST_COST_IN_PATCHES = 4.5  # A cheaper way is taken as it is.
_GROWTH = 0.6  # On real runs size grows as steps to this power, as the same weights flip often.
_PLATEAU = 0.3  # Of the dense size.
_LEAST_SAVING_BYTES = 16_000
_WAIT_SECONDS = 10
_BYTES_WORTH_A_SECOND = 5e6


class Estimate(NamedTuple):
    request: MergeRequest
    seconds: float


def estimate_merge(base: int, newest: Sequence[Record], cost: float) -> Estimate | None:
    """The request to make and how long to wait, or None if a merged patch would save little.

    `newest` runs back from the target towards `base`. `cost` is that of the best route known.
    """
    sizes = [record.patch_bytes for record in newest if record.patch]
    if not sizes or cost < _LEAST_COST_IN_PATCHES * (step := fmean(sizes)):
        return None
    steps = newest[0].version - base
    estimate = max(step, min(step * steps**_GROWTH, _PLATEAU * newest[0].dense_bytes))
    saving = cost - estimate
    if saving < max(_LEAST_SAVING_BYTES, cost / 3):
        return None
    # One made a few steps ago will do, so that peers who return together share it.
    slack = int(min(estimate / step, steps) / 3)
    request = MergeRequest(base, newest[0].version - slack)
    return Estimate(request, _WAIT_SECONDS + saving / _BYTES_WORTH_A_SECOND)


def fulfilment(request: MergeRequest, spans: Iterable[Span]) -> Span | None:
    return next((s for s in spans if s.base == request.base and s.version >= request.least), None)
