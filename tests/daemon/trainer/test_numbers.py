import random

import pytest

from pulsenet_daemon.trainer.numbers import Knowledge, objection, version_after

NOW = 1_800_000_000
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


def test_a_recovery_that_knows_nothing_lands_past_an_earlier_one_and_its_steps():
    first = version_after(412, NOW)
    assert 412 < first < first + 3000 < version_after(0, NOW + 3600) < 2**31


@pytest.mark.parametrize("highest", [0, 10**9])
def test_with_a_wrong_clock_it_lands_well_past_what_is_known_and_seldom_in_one_place(highest):
    random.seed(0)
    versions = {version_after(highest, now=0) for _ in range(100)}
    assert min(versions) >= highest + 1000 and len(versions) > 50
