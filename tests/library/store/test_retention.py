from itertools import pairwise

import pytest

from pulsenet._store.retention.policy import Kept, choices, default_limit


def test_the_default_has_room_for_a_tiny_model():
    assert default_limit(14_000_000_000) == 63_000_000_000
    assert default_limit(1000) == 64_000_000


def test_the_least_useful_goes_first_and_the_newest_anchor_last():
    found = list(choices(160, whole={1, 51, 101, 151}, in_demand={51}, base={1}))
    assert found[:6] == [
        Kept({1, 51, 101, 151}, first_patch=101),
        Kept({1, 51, 151}, first_patch=151),
        Kept({1, 151}, first_patch=152),
        Kept({1, 151}, first_patch=152, merged=False),
        Kept({151}, first_patch=152, merged=False),
        Kept(set(), first_patch=137, merged=False),
    ]


@pytest.mark.parametrize("whole", [set(), {1}, {1, 7}, {3, 5, 7}, {7, 12}])
def test_no_choice_drops_the_way_forward_and_none_the_way_back_without_saying_so(whole):
    found = list(choices(9, whole, in_demand=set(), base={1}))
    assert all(less.anchors <= more.anchors for more, less in pairwise(found))
    assert all(kept.first_patch <= 10 for kept in found)
    assert found[-1] == Kept(set(), 10, merged=False)
    for kept in (each for each in found if each.merged and whole):
        assert max(whole) in kept.anchors and kept.first_patch <= max(whole) + 1
