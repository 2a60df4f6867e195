import pytest

from library.format.samples import record
from pulsenet._format.blob import Blob
from pulsenet._format.holdings import Holdings, holdings_of
from pulsenet._store.planner import Supply
from pulsenet_daemon.sync.carryover import worth_carrying

DENSE, STEP = 1_000_000, 100_000
RECORDS = {
    version: record(version, patch=Blob(bytes(32), STEP, 4 << 20), dense_bytes=DENSE)
    for version in range(1, 21)
}


def carried(held, own=(), offered=RECORDS, records=RECORDS, room=100 * DENSE):
    supply = Supply(holdings_of([], [], own), [Holdings(), holdings_of([], [], offered)])
    return worth_carrying(held, RECORDS[20], records.get, supply, room)


@pytest.mark.parametrize(
    ("held", "own", "expected"),
    [
        pytest.param({}, [], [], id="nothing is here"),
        pytest.param({20: 1}, [], [20], id="the target needs no patch"),
        pytest.param({20: 0, 21: DENSE}, [], [], id="nothing of use is here"),
        pytest.param({18: 4 * STEP}, [], [18], id="it saves more than its patches"),
        pytest.param({18: 2.5 * STEP}, [], [], id="packed, it is smaller than its patches"),
        pytest.param({18: 1}, [19, 20], [18], id="its patches are here"),
        pytest.param({17: 2 * STEP, 18: 4 * STEP}, [], [18, 17], id="a newer one has paid"),
        pytest.param({17: 2 * STEP, 18: 1}, [], [], id="a newer one has not"),
        pytest.param({10: DENSE, 11: DENSE}, RECORDS, [11], id="patches outgrow the model"),
    ],
)
def test_an_earlier_download_is_carried_forward_only_if_that_is_cheaper(held, own, expected):
    assert carried(held, own) == expected


@pytest.mark.parametrize(
    "gap",
    [
        {"offered": [18, 20]},
        {"records": RECORDS | {19: None}},
        {"records": RECORDS | {19: record(19, patch=None)}},
    ],
    ids=["not on offer", "no record", "no patch"],
)
def test_nothing_is_carried_across_a_missing_patch(gap):
    assert carried({18: DENSE, 19: DENSE}, **gap) == [19]


def test_only_patches_that_are_still_to_be_fetched_need_room():
    held = {17: DENSE, 19: DENSE}
    assert carried(held, room=2 * STEP) == [19]
    assert carried(held, own=[18, 19], room=2 * STEP) == [19, 17]
