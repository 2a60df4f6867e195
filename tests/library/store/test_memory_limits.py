import pytest

from pulsenet._store.memory import fits

GB = 10**9


@pytest.mark.parametrize(
    ("wanted", "taken", "free", "expected"),
    [
        (30 * GB, 0, 64 * GB, True),
        (33 * GB, 0, 128 * GB, False),  # Over a quarter.
        (30 * GB, 0, 59 * GB, False),  # Less than as much again would be left.
        (30 * GB, 30 * GB, 30 * GB, True),  # It has its room already.
        (30 * GB, 30 * GB, 29 * GB, False),  # Others have grown since.
        (1000, 0, 64_000_000, False),  # Docker's default /dev/shm.
    ],
)
def test_copies_take_a_quarter_of_the_memory_at_most_and_leave_room(wanted, taken, free, expected):
    assert fits(wanted, taken, free, installed=128 * GB) == expected
