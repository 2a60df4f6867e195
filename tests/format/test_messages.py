import msgpack
import pytest

from format.samples import mutations
from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import messages, wire
from pulsenet._format.holdings import Holdings, Part, holdings_of

ROOT, PATCH = b"r" * 32, Part("patch", 3)
CHUNK = {"format": 1, "type": "getchunk", "part": ["patch", 3, 0], "root": ROOT, "chunk": 0}
HOLDINGS = Holdings((9,), (1, 5), ((2, 9),))
WIRE = [
    (
        wire.Hello(b"i", b"p", "gpu-1", "inference", ("/a",)),
        {
            "type": "hello",
            "invitation": b"i",
            "proof": b"p",
            "name": "gpu-1",
            "role": "inference",
            "addresses": ["/a"],
        },
    ),
    (wire.Refusal("no"), {"type": "refusal", "reason": "no"}),
    (wire.Report("waiting", Holdings()), {"type": "report", "state": "waiting", "holdings": {}}),
    (
        wire.Report("stuck", HOLDINGS, "why", 9, 8, b"h"),
        {
            "type": "report",
            "state": "stuck",
            "holdings": {"copies": [9], "anchors": [1, 5], "patches": [[2, 9]]},
            "reason": "why",
            "version": 9,
            "serving": 8,
            "head": b"h",
        },
    ),
    (wire.GetRecords(1, 2), {"type": "getrecords", "first": 1, "last": 2}),
    (wire.Records((b"a", b"b")), {"records": [b"a", b"b"]}),
    (
        wire.GetChunkList(PATCH, ROOT),
        {"type": "getchunklist", "part": ["patch", 3, 0], "root": ROOT},
    ),
    (wire.GetChunk(PATCH, ROOT, 0), CHUNK),
    (wire.GetSegment(ROOT), {"type": "getsegment", "hash": ROOT}),
]
each_message = pytest.mark.parametrize(
    ("message", "fields"), WIRE, ids=[type(message).__name__ for message, _ in WIRE]
)


def request(**changes):
    return messages.decode_any(msgpack.packb(CHUNK | changes), wire.Request, "A request")


def test_a_message_is_a_msgpack_map_that_starts_with_its_format():
    expected = b"\x84\xa6format\x01\xa4type\xaagetrecords\xa5first\x01\xa4last\xcd\x01\x00"
    assert messages.encode(wire.GetRecords(1, 256)) == expected


@each_message
def test_messages_between_neighbours_keep_their_keys(message, fields):
    encoded = msgpack.packb({"format": 1} | fields)
    assert messages.encode(message) == encoded
    assert messages.decode(encoded, type(message), "It") == message


@each_message
def test_a_mutated_message_is_read_or_refused_as_bad_data(message, fields):
    refused = 0
    for data in mutations(messages.encode(message)):
        try:
            messages.decode(data, type(message), "It")
        except (BadDataError, NewerFormatError):
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("extra", [{"hint": [1, {"a": 2}]}, {"hint": 1, "requires": ["chunk"]}])
def test_an_unknown_key_is_ignored(extra):
    assert request(**extra) == wire.GetChunk(PATCH, ROOT, 0)


def test_an_unknown_key_in_an_inner_map_is_ignored():
    encoded = msgpack.packb({"format": 1, "state": "new", "holdings": {"later": [1]}})
    assert messages.decode(encoded, wire.Report, "It") == wire.Report("new", Holdings())


@pytest.mark.parametrize(
    "changes", [{"hint": 1, "requires": ["hint"]}, {"format": 2}, {"format": 2, "root": "other"}]
)
def test_a_newer_format_or_an_unknown_required_key_asks_for_an_upgrade(changes):
    with pytest.raises(NewerFormatError, match="A request needs a newer pulsenet"):
        request(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"format": None},
        {"type": "hello"},
        {"part": ["patch", 0, 0]},
        {"part": ["patch", 2**62, 0]},
        {"part": ["patch", True, 0]},
        {"chunk": -1},
        {"chunk": "0"},
        {"root": ROOT[1:]},
        {"root": "cnJy" * 10 + "cnI="},  # The base64 of a hash is no hash.
        {"requires": "chunk"},
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_or_range_is_malformed(changes):
    with pytest.raises(BadDataError, match="A request is malformed"):
        request(**changes)


@pytest.mark.parametrize(
    "data",
    [b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x01", msgpack.packb(CHUNK) + b"\0"],
    ids=["deep", "long", "list as key", "trailing"],
)
def test_bytes_that_are_not_one_plain_map_are_malformed(data):
    with pytest.raises(BadDataError, match="malformed"):
        messages.decode_any(data, wire.Request, "A request")


def test_patches_are_listed_as_runs():
    assert holdings_of([9], [5, 1], [9, 2, 3, 4, 7, 8, 11]) == Holdings(
        (9,), (1, 5), ((2, 4), (7, 9), (11, 11))
    )


def test_holdings_that_are_too_many_to_list_keep_the_newest():
    holdings = holdings_of([], range(1, 201), range(2, 201, 2))
    assert messages.decode(messages.encode(holdings), Holdings, "It") == holdings
    assert (holdings.anchors[-1], holdings.patches[-1]) == (200, (200, 200))
