from itertools import pairwise

import pytest

from library.format.samples import record
from pulsenet._format.blob import Blob
from pulsenet._format.holdings import PATCH, SEGMENTS, Part
from pulsenet._store.retention.claims import Claim, before_jumps, claims
from pulsenet._store.retention.policy import (
    Extent,
    Kept,
    choices,
    choices_for_anchor,
    default_limit,
)

WHOLE = {1, 51, 101, 151}


def anchors_of(found):
    return list(dict.fromkeys(tuple(filter(kept.has_anchor, sorted(WHOLE))) for kept in found))


def test_the_default_follows_the_largest_model_and_counts_its_blocks():
    assert default_limit([Extent(1000), Extent(14_000_000_000)], 4096) == 63_000_000_000
    assert default_limit([Extent(100_000_000, 100_000)], 4000) == 2_250_000_000
    assert default_limit([Extent(1000)], 4096) == 64_000_000


def test_the_least_useful_goes_first_and_the_newest_anchor_last():
    assert choices(160, WHOLE, base={1}, claims=())[:6] == [
        Kept({1, 101, 151}, first_patch=101),
        Kept({1, 151}, first_patch=151),
        Kept({1, 151}, first_patch=152),
        Kept({1, 151}, first_patch=152, merged=False),
        Kept({151}, first_patch=152, merged=False),
        Kept(set(), first_patch=137, merged=False),
    ]


def test_claims_go_after_all_else_and_the_strongest_last():
    found = choices(160, WHOLE, base={1}, claims=[Claim(51), Claim(101)])
    assert anchors_of(found) == [(1, 51, 101, 151), (51, 101, 151), (51, 101), (51,), ()]


def test_a_new_anchor_costs_the_one_before_it_and_never_a_claim_or_the_newest_patch():
    found = choices_for_anchor(160, choices(160, WHOLE, base={1}, claims=[Claim(51)]), base={1})
    assert anchors_of(found) == [(1, 51, 101, 151), (1, 51, 151), (1, 51), (51,)]
    assert all(kept.has_patch(160) for kept in found)


@pytest.mark.parametrize("whole", [set(), {1}, {1, 7}, {3, 5, 7}, {7, 12}])
def test_no_choice_drops_the_way_forward_and_none_the_way_back_without_saying_so(whole):
    found = choices(9, whole, base={1}, claims=())
    assert all(less.anchors <= more.anchors for more, less in pairwise(found))
    assert all(kept.first_patch <= 10 for kept in found)
    assert found[-1] == Kept(set(), 10, merged=False)
    for kept in (each for each in found if each.merged and whole):
        assert max(whole) in kept.anchors and kept.first_patch <= max(whole) + 1


@pytest.mark.parametrize(
    ("patches", "left"),
    [
        pytest.param([5, 5, 5, 40], [], id="a larger step is no jump"),
        pytest.param([600, 600, 700], [], id="nor is a dense run"),
        pytest.param([5, 5, 600, 600], [2], id="dense mistakes"),
        pytest.param([300, 300, 670, 670], [2], id="among large steps"),
        pytest.param([5, 600, 5, 600], [1, 3], id="with a step between"),
        pytest.param([5, *[600] * 20], [1], id="just in time"),
        pytest.param([5, *[600] * 21], [], id="meant"),
    ],
)
def test_a_jump_is_a_patch_well_above_the_step_before_it(patches, left):
    history = [
        record(
            number, patch=Blob(b"p" * 32, size, 16384), patch_bytes=size, state=bytes([number]) * 32
        )
        for number, size in enumerate(patches, start=1)
    ]
    assert before_jumps(reversed(history)) == left


def test_only_what_is_held_is_claimed_and_the_last_good_model_first():
    demand = {Part(SEGMENTS, 9), Part(SEGMENTS, 1), Part(PATCH, 8)}
    found = claims([5, 7], demand, whole={1, 3}, patches={4, 5, 7, 8})
    assert found == [Claim(3, range(4, 6)), Claim(1), Claim(None, range(8, 9))]
