import errno

import pytest

from checkpoints import flip_byte
from library.format.samples import hash_of
from pulsenet._errors import BadDataError
from pulsenet._format.pack import Packed
from pulsenet._os import files
from pulsenet._store.segments import Segments, unpack

PLAIN, HASH, PAYLOAD = b"weights!", hash_of(b"weights!"), b"\0weights!"
STORED = b"\x08\0\0\0" + PAYLOAD
BUNDLE = [Packed(hash_of(plain), 4, b"\0" + plain) for plain in (b"zero", b"one!", b"two!")]
HASHES = [each.hash for each in BUNDLE]


@pytest.fixture
def lost():
    return []


@pytest.fixture
def segments(tmp_path, lost):
    return Segments(tmp_path, lost.append)


def test_a_segment_is_stored_under_the_hash_of_its_plain_bytes(tmp_path, segments, lost):
    assert (segments.packed(HASH), lost) == (None, [])
    segments.put([Packed(HASH, 8, PAYLOAD)])
    assert (tmp_path / HASH.hex()).read_bytes() == STORED
    assert (
        segments.read(HASH, memoryview(buffer := bytearray(8))) == segments.packed(HASH) == PAYLOAD
    )
    assert buffer == PLAIN


@pytest.mark.parametrize("payload", [b"", b"\0weights?", PAYLOAD[:-1], PAYLOAD + b"!", b"\xee"])
def test_a_wrong_payload_does_not_unpack(payload):
    with pytest.raises(BadDataError):
        unpack(payload, HASH, memoryview(bytearray(8)))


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
    segments.put([Packed(HASH, 8, PAYLOAD)])
    segments.put([Packed(bytes(32), 8, PAYLOAD)])
    (tmp_path / ("z" * 64)).touch()
    segments.keep({HASH})
    assert {path.name for path in tmp_path.iterdir()} == {HASH.hex(), "z" * 64}


def readable(segments):
    return [each.hash for each in BUNDLE if segments.packed(each.hash) == each.payload]


def test_a_file_that_decays_after_it_was_written_is_not_sent(tmp_path, segments, lost):
    segments.put([Packed(HASH, 8, PAYLOAD)])
    flip_byte(tmp_path / HASH.hex(), 7)
    assert (segments.packed(HASH), lost) == (None, [tmp_path / HASH.hex()])


def test_a_bundle_is_one_file_that_the_next_run_reads(tmp_path, segments, lost):
    segments.put(BUNDLE)
    assert len([*tmp_path.iterdir()]) == 1
    assert readable(segments) == readable(Segments(tmp_path, lost.append)) == HASHES
    assert (segments.hashes(), lost) == ({*HASHES}, [])


@pytest.mark.parametrize("is_restarted", [False, True])
def test_no_flipped_byte_of_a_pack_goes_unnoticed_or_stays(tmp_path, is_restarted):
    index, payload = 4 + 3 * 52, 5
    for at in range(index + 3 * payload):
        folder, lost = tmp_path / str(at), []
        (segments := Segments(folder, lost.append)).put(BUNDLE)
        flip_byte(*folder.iterdir(), at)
        segments = Segments(folder, lost.append) if is_restarted else segments
        for check, _ in segments.checks():
            check()
        if at < index:  # A running node still has the index.
            expected = [] if is_restarted else HASHES
        else:
            expected = [each for n, each in enumerate(HASHES) if n != (at - index) // payload]
        assert readable(segments) == readable(Segments(folder, lost.append)) == expected
        assert len(lost) == 1


def test_collection_trims_a_pack_and_removes_an_unused_one(tmp_path, segments, lost):
    segments.put(BUNDLE)
    segments.keep({*HASHES[1:]})
    assert readable(segments) == readable(Segments(tmp_path, lost.append)) == HASHES[1:]
    segments.keep(set())
    assert ([*tmp_path.iterdir()], segments.hashes(), lost) == ([], set(), [])


def test_a_full_disk_neither_stops_a_collection_nor_brings_damage_back(
    tmp_path, segments, monkeypatch
):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    segments.put(BUNDLE)
    flip_byte(*tmp_path.iterdir(), 4 + 3 * 52)
    monkeypatch.setattr(files, "write_file", refuse)
    segments.keep({*HASHES[:2]})
    assert readable(segments) == HASHES[1:]
    assert HASHES[0] not in segments.hashes()


def test_a_segment_outlasts_one_of_the_two_packs_that_have_it(tmp_path, segments):
    segments.put(BUNDLE[:2])
    (first,) = tmp_path.iterdir()
    segments.put(BUNDLE[1:])
    first.unlink()
    assert readable(segments) == HASHES[1:]


def test_a_pack_goes_with_its_last_segment(tmp_path, segments):
    segments.put(BUNDLE)
    for count, segment_hash in enumerate(HASHES):
        assert readable(segments) == HASHES[count:]
        segments.remove(segment_hash)
    assert not [*tmp_path.iterdir()]


def test_a_removed_segment_stays_removed_when_another_pack_goes(tmp_path, segments):
    segments.put([Packed(bytes([n]) * 32, 1, b"\0a") for n in range(2)])
    (other,) = tmp_path.iterdir()
    segments.put(BUNDLE)
    segments.remove(HASHES[0])
    other.unlink()
    assert segments.hashes() == {*HASHES[1:]}


def test_a_torn_pack_on_a_read_only_disk_is_one_loss(tmp_path, lost, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only")

    (tmp_path / "torn.pack").touch()
    monkeypatch.setattr(type(tmp_path), "unlink", refuse)
    assert (Segments(tmp_path, lost.append).hashes(), len(lost)) == (set(), 1)
