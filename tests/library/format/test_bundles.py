from types import SimpleNamespace

import pytest

from pulsenet._errors import BadDataError
from pulsenet._format import bundles
from pulsenet._format.bitsets import bits_of, numbers_in

SIZES = [36, 36, 36, 500, 36, 136, 36]  # Each counts for 64 more.


def test_neighbours_share_a_bundle_while_they_fit_and_a_large_segment_is_alone():
    found = bundles.bundled([SimpleNamespace(size=size) for size in SIZES], most=300)
    assert [[each.size for each in bundle.segments] for bundle in found] == [
        [36, 36, 36],
        [500],
        [36, 136],
        [36],
    ]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [(range(7), [0, 1, 2]), ([1, 4, 6], [1, 4, 6]), ([3, 4], [3]), ([2, 3, 4], [2])],
)
def test_a_request_gets_the_lowest_pieces_that_fit_and_at_least_one(pieces, expected):
    assert numbers_in(bundles.first_bundle(bits_of(pieces), SIZES.__getitem__, 300)) == expected


def test_a_reply_is_numbered_payloads_and_a_cut_one_is_refused():
    reply = bytes.fromhex("00000007 00000002 6162 00010000 00000001 63")
    assert bundles.encode_reply({7: b"ab", 65536: b"c"}) == reply
    assert dict(bundles.decode_reply(reply)) == {7: b"ab", 65536: b"c"}
    for length in {*range(1, len(reply))} - {10}:
        with pytest.raises(BadDataError, match="ends inside"):
            dict(bundles.decode_reply(reply[:length]))


@pytest.mark.parametrize("payloads", [{7: b""}, {7: b"a", 6: b"b"}])
def test_a_reply_with_an_empty_or_misplaced_piece_is_refused(payloads):
    with pytest.raises(BadDataError, match="empty, or out of order"):
        dict(bundles.decode_reply(bundles.encode_reply(payloads)))
