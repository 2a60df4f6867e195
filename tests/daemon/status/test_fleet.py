import msgspec
import pytest

from pulsenet._format.control import PeerStatus
from pulsenet_daemon.status.fleet import shortfall


def fleet(*versions, reason=None):
    return [
        PeerStatus(
            str(number),
            f"gpu-{number}",
            "inference",
            "t",
            "syncing",
            reason,
            version,
            None,
            0,
            True,
        )
        for number, version in enumerate(versions)
    ]


@pytest.mark.parametrize(
    ("versions", "share", "min_peers", "enough"),
    [
        ([], 1, None, False),
        ([5, 6], 1, None, True),
        ([5, 4], 1, None, False),
        ([5, None], 0.5, None, True),
        ([5] * 7 + [4] * 18, 0.28, None, True),  # In floats, 0.28 * 25 is over 7.
        ([4], 0, None, False),
        ([5, 5, 4], None, 2, True),
        ([5, 4, 4], None, 2, False),
        ([5, 5], 1, 3, False),
        ([5, 5, 4], 1, 2, False),
    ],
)
def test_both_the_share_and_the_count_must_be_met(versions, share, min_peers, enough):
    assert (shortfall(fleet(*versions), 5, share, min_peers) is None) == enough


def test_a_shortfall_names_who_lags_and_why():
    assert shortfall(fleet(5, 4, None, reason="The disk is full."), 5, 1, 4) == (
        "1 of the 3 inference peers have version 5. "
        "At least 4 are wanted. Start more with `pulsenet join`. "
        "gpu-1 has version 4. The disk is full. gpu-2 has no version. The disk is full."
    )


def test_a_shortfall_names_ten_peers_and_counts_the_rest():
    text = shortfall(fleet(*[4] * 25), 5, 1, None)
    assert text.count("gpu-") == 10
    assert "15 more lag" in text


def test_a_peer_whose_engine_lags_is_not_said_to_lack_the_weights():
    (peer,) = fleet(5)
    lagging = [msgspec.structs.replace(peer, has_engine=True, serving=each) for each in (4, None)]
    assert "gpu-0 serves version 4. gpu-0 serves no version." in shortfall(lagging, 5, 1, None)
