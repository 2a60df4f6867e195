import math

import pytest

from checkpoints import flip_byte
from library.format.samples import CHANNEL, SECRET, merge
from pulsenet._format.merge import sign_merge
from pulsenet._format.wire import MOST_MERGE_REQUESTS
from pulsenet._store.merges import Merges


@pytest.fixture
def merges(tmp_path):
    return Merges(tmp_path, CHANNEL, lambda path: None)


def add(merges, base, version):
    blob = merges.blobs.put(base, b"%100d" % version)
    merges.expect(signed := sign_merge(SECRET, merge(base, version, blob)))
    return signed


def held(merges):
    merges.take_stock()
    return [(span.base, span.version) for span in merges.spans]


def restarted(merges):
    return Merges(merges.blobs.folder, CHANNEL, lambda path: None)


def test_a_merged_patch_outlives_a_restart_and_gives_way_to_the_next_from_its_base(merges):
    *_, last = (add(merges, *ends) for ends in [(5, 9), (1, 9), (5, 12)])
    assert held(merges) == held(restarted(merges)) == [(1, 9), (5, 12)]
    assert (restarted(merges).get(5), merges.get(2)) == (last, None)
    assert len(list(merges.blobs.folder.iterdir())) == 4


def test_a_statement_is_not_offered_until_its_own_blob_is_in(merges):
    add(merges, 5, 9)
    merges.expect(sign_merge(SECRET, merge(5, 12)))
    assert held(merges) == held(restarted(merges)) == []


def test_a_damaged_statement_is_dropped_with_its_blob(merges):
    add(merges, 5, 9)
    flip_byte(merges.blobs.folder / "000000000005.signed")
    merges = restarted(merges)
    merges.collect(1, math.inf)
    assert (merges.spans, list(merges.blobs.folder.iterdir())) == ((), [])


@pytest.mark.parametrize(
    ("oldest", "room", "bases"),
    [
        pytest.param(10, 400, [1, 2, 3, 4], id="all fit"),
        pytest.param(10, 399, [1, 3, 4], id="the stalest goes first"),
        pytest.param(10, 0, [1, 3], id="the seeds' and the newest stay whatever their size"),
        pytest.param(12, 400, [3, 4], id="no patch leads on from its end"),
    ],
)
def test_collection_keeps_the_most_useful_that_fit(merges, oldest, room, bases):
    for ends in (1, 10), (2, 11), (3, 13), (4, 12):
        add(merges, *ends)
    merges.collect(oldest, room)
    assert [span.base for span in merges.spans] == bases
    assert sorted(int(path.name[:12]) for path in merges.blobs.folder.iterdir()) == sorted(
        bases * 2
    )


def test_one_that_has_expired_takes_no_room_from_the_rest(merges):
    for ends in (1, 10), (2, 13), (3, 13):
        add(merges, *ends)
    merges.collect(12, 200)
    assert held(merges) == [(2, 13), (3, 13)]


def test_however_small_they_are_only_a_few_are_kept(merges):
    for base in range(1, MOST_MERGE_REQUESTS + 3):
        add(merges, base, 100)
    merges.collect(1, math.inf)
    assert len(merges.spans) == MOST_MERGE_REQUESTS
