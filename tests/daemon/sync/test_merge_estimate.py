import pytest

from library.format.samples import record
from pulsenet._format.blob import Blob
from pulsenet._format.holdings import Span
from pulsenet._format.wire import MergeRequest
from pulsenet_daemon.sync.merge_estimate import RECORDS_SAMPLED, estimate_merge, fulfilment

HEAD, STEP, PATCH = 1000, 1_000_000, Blob(bytes(32), 1, 1024)


def hoped(behind, cost=None, step=STEP, patch=PATCH):
    versions = range(HEAD, HEAD - min(behind, RECORDS_SAMPLED), -1)
    newest = [record(v, patch=patch, patch_bytes=step, dense_bytes=100 * step) for v in versions]
    return estimate_merge(HEAD - behind, newest, behind * step if cost is None else cost)


@pytest.mark.parametrize(
    "situation",
    [
        pytest.param({"behind": 0}, id="current"),
        pytest.param({"behind": 3}, id="a few steps behind"),
        pytest.param({"behind": 29, "cost": 0}, id="it has the patches"),
        pytest.param({"behind": 29, "cost": 9 * STEP}, id="a way nearly as cheap is known"),
        pytest.param({"behind": 29, "step": 100}, id="too few bytes to matter"),
        pytest.param({"behind": 29, "patch": None}, id="no patch to judge by"),
    ],
)
def test_the_trainer_is_not_troubled_for_a_small_saving(situation):
    assert hoped(**situation) is None


@pytest.mark.parametrize("behind", [10, 29, HEAD - 1])
def test_a_peer_far_behind_requests_a_patch_to_the_head_or_shortly_before(behind):
    request = hoped(behind).request
    assert request.base == HEAD - behind and HEAD - behind / 3 <= request.least < HEAD


def test_a_merged_patch_is_expected_to_beat_an_anchor_however_old_its_base():
    assert hoped(HEAD - 1, cost=67 * STEP)


def test_a_greater_saving_is_worth_a_longer_wait():
    assert 0 < hoped(29).seconds < hoped(29, step=100 * STEP).seconds


@pytest.mark.parametrize(
    ("base", "version", "fulfils"),
    [(5, 20, True), (5, 21, True), (5, 19, False), (4, 20, False), (6, 20, False)],
)
def test_only_a_patch_from_the_same_base_that_goes_far_enough_fulfils_a_request(
    base, version, fulfils
):
    span = Span(base, version, 100)
    assert fulfilment(MergeRequest(5, 20), [Span(1, 30, 100), span]) == (span if fulfils else None)
