import pytest

from library.format.samples import hash_of
from pulsenet._errors import BadDataError
from pulsenet._store.segments import Segments, unpack

PLAIN, HASH, PAYLOAD = b"weights!", hash_of(b"weights!"), b"\0weights!"
STORED = b"\x08\0\0\0" + PAYLOAD


@pytest.fixture
def lost():
    return []


@pytest.fixture
def segments(tmp_path, lost):
    return Segments(tmp_path, lost.append)


def test_a_segment_is_stored_under_the_hash_of_its_plain_bytes(tmp_path, segments, lost):
    assert (segments.packed(HASH), lost) == (None, [])
    segments.put_checked(HASH, 8, PAYLOAD)
    assert (tmp_path / HASH.hex()).read_bytes() == STORED
    assert (
        segments.read(HASH, memoryview(buffer := bytearray(8))) == segments.packed(HASH) == PAYLOAD
    )
    assert buffer == PLAIN


@pytest.mark.parametrize("payload", [b"", b"\0weights?", PAYLOAD[:-1], PAYLOAD + b"!", b"\xee"])
def test_a_wrong_download_is_never_stored(segments, payload):
    with pytest.raises(BadDataError):
        segments.put_checked(HASH, 8, payload)
    assert not segments.hashes()


def test_a_payload_cannot_pass_on_what_the_buffer_last_held():
    with pytest.raises(BadDataError, match="not packed on its own"):
        unpack(b"\1", HASH, memoryview(bytearray(PLAIN)))


@pytest.mark.parametrize(
    "stored", [b"", STORED[:-1], STORED + b"!", STORED[:-1] + b"?", b"\xff" * 4 + PAYLOAD]
)
@pytest.mark.parametrize("size_known", [True, False])
def test_a_damaged_segment_is_dropped_and_reported(tmp_path, segments, lost, stored, size_known):
    (path := tmp_path / HASH.hex()).write_bytes(stored)
    found = segments.read(HASH, memoryview(bytearray(8))) if size_known else segments.packed(HASH)
    assert (found, segments.hashes(), lost) == (None, set(), [path])


def test_collection_keeps_what_is_wanted_and_spares_strangers(tmp_path, segments):
    segments.put(HASH, 8, PAYLOAD)
    segments.put(bytes(32), 8, PAYLOAD)
    (tmp_path / ("z" * 64)).touch()
    segments.keep({HASH})
    assert {path.name for path in tmp_path.iterdir()} == {HASH.hex(), "z" * 64}
