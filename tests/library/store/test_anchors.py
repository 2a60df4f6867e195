import pytest

from library.format.samples import record
from pulsenet._store.retention.anchors import needs_anchor, should_flag


def flagged(count, patch_bytes, every):
    history = []
    for version in range(1, count + 1):
        anchor = should_flag(reversed(history), patch_bytes, 1000, every)
        history.append(record(version, anchor=anchor, patch_bytes=patch_bytes))
    return [each.version for each in history if each.anchor]


@pytest.mark.parametrize(
    ("count", "patch_bytes", "every", "anchors"),
    [
        pytest.param(101, 1, None, [1, 51, 101], id="small patches"),
        pytest.param(12, 100, None, [1, 6, 11], id="half the dense size"),
        pytest.param(3, 700, None, [1, 2, 3], id="dense changes"),
        pytest.param(3, 1, 1, [1, 2, 3], id="every version"),
        pytest.param(130, 700, 60, [1, 61, 121], id="a setting overrides both rules"),
    ],
)
def test_anchors_are_flagged_by_steps_and_by_bytes(count, patch_bytes, every, anchors):
    assert flagged(count, patch_bytes, every) == anchors


def test_an_anchor_is_flagged_when_the_records_reach_back_to_none():
    assert should_flag([record(9), record(8)], 1, 1000, None)


@pytest.mark.parametrize(
    ("version", "anchors", "patches", "needed"),
    [
        pytest.param(4, {3}, {4}, False, id="can rebuild"),
        pytest.param(5, {5}, set(), False, id="has this one"),
        pytest.param(5, {3}, {4, 5}, True, id="this one is flagged"),
        pytest.param(7, {3}, {4, 5, 6, 7}, True, id="skipped a flagged one"),
        pytest.param(7, {6}, {7}, False, id="cut a later one"),
        pytest.param(7, {5}, {7}, True, id="lost a patch"),
        pytest.param(4, {5}, {3, 4}, True, id="records run out"),
    ],
)
def test_a_node_cuts_an_anchor_when_flagged_or_unable_to_rebuild(version, anchors, patches, needed):
    history = [record(each, anchor=each == 5) for each in range(version, 2, -1)]
    assert needs_anchor(history, anchors, patches) == needed
