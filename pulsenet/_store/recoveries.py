"""How old the weights of a recovery are. Its number is the highest, but they may not be new."""

from collections.abc import Callable, Iterable

from pulsenet._format.record import Record

Records = Callable[[int], Record | None]  # By version.


def origin(record: Record, records: Records) -> int:
    """The version under which a record's weights were published, before any recovery took them."""
    version, earlier = record.version, record
    while earlier.is_recovery and earlier.restores and earlier.restores < version:
        version = earlier.restores
        earlier = records(version) or earlier
    return version


def goes_back(record: Record, head: Record, records: Records) -> bool:
    """Whether a record is a recovery of weights that the head has left behind.

    If another record is held for those weights, they are of another branch, and not comparable.
    """
    if not record.is_recovery or record.state == head.state:
        return False
    version = origin(record, records)
    held = records(version)
    return version < origin(head, records) and (not held or held.state == record.state)


def passed_over(head: Record, newest_first: Iterable[Record], records: Records) -> Record | None:
    """The newest record whose weights the head, a recovery, should have restored instead."""
    restored = origin(head, records)
    for record in newest_first:
        if record.version <= restored:
            break
        if goes_back(head, record, records):
            return record if _leads_from(restored, record, records) else None
    return None


def _leads_from(version: int, record: Record, records: Records) -> bool:
    """Whether a record is past a later recovery, or else all since `version` are held."""
    return record.since > version or all(map(records, range(record.version, version, -1)))
