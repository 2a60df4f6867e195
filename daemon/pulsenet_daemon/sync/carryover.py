"""Which of a join's earlier downloads are worth carrying forward to its present target."""

from collections.abc import Mapping

from pulsenet._format.holdings import PATCH, Part
from pulsenet._format.record import Record
from pulsenet._store.planner import PACKED_SHARE, Records, Supply


def worth_carrying(
    held_bytes: Mapping[int, int], target: Record, records: Records, supply: Supply, room: int
) -> list[int]:
    """The versions to carry, newest first. `held_bytes` has each one's plain bytes on disk.

    Each must save more than its further patches cost, and all patches together, which stay on
    disk until the join ends, must be smaller than the model. New ones must fit in `room`.
    """
    carried: list[int] = []
    stored = unpaid = 0
    for version in range(target.version, min(held_bytes, default=target.version) - 1, -1):
        if PACKED_SHARE * held_bytes.get(version, 0) > unpaid:
            carried.append(version)
            unpaid = 0
        record = records(version)
        size = record.patch.stored_size if record and record.patch else None
        cost = size and supply.cost(Part(PATCH, version), size)
        if size is None or cost is None or (stored := stored + size) > target.dense_bytes:
            break
        if (room := room - cost) < 0:
            break
        unpaid += cost
    return carried
