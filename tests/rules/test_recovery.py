import random

import pytest

from pulsenet._rules.recovery import Knowledge, objection, version_after

SOUND = {"head": 5, "taken": 5, "heard": 5, "is_unrecovered": False}


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"is_unrecovered": True}, "out of date"),
        ({"heard": 6}, "out of date"),
        ({"head": 4}, "record of version 5 is damaged"),
    ],
)
def test_a_trainer_signs_only_if_the_next_number_is_surely_free(facts, reason):
    assert objection(Knowledge(**SOUND)) is None
    assert reason in objection(Knowledge(**SOUND | facts))


@pytest.mark.parametrize("highest", [0, 9999, 10_000, 1_234_567])
def test_a_recovery_lands_well_past_what_is_known_and_seldom_in_one_place(highest):
    random.seed(0)
    versions = {version_after(highest) for _ in range(100)}
    assert min(versions) > highest + 10_000 and len(versions) > 50
