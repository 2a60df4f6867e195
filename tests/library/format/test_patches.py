import msgpack
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from allocation import allocating_under
from library.format import golden
from library.format.samples import CONFIG, WEIGHTS, hash_of, manifest_of, mutations, raw_layout
from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import limits
from pulsenet._format.layout import File
from pulsenet._format.manifest import decode_manifest
from pulsenet._format.patch import MAGIC, NO_BASE, Patch, encode_index
from pulsenet._patch.replay import Replay

BASE = decode_manifest(golden.MANIFEST)
OLD, NEW = [b"{}", b"old bits"], [b"hi", b"{}", b"new bits"]
TARGET = manifest_of([File("a.txt", 2, b""), CONFIG, WEIGHTS], NEW)


def read(data):
    def read_at(offset, size):
        assert 0 <= offset <= offset + size <= len(data)
        return data[offset : offset + size]

    return Patch(read_at, len(data))


def replayed(data):
    def read_old(segment, buffer):
        buffer[:] = OLD[segment.number]

    replay = Replay(BASE, read_old, [read(data)])
    buffers = [bytearray(segment.size) for segment in replay.layout.segments]
    for segment, buffer in zip(replay.layout.segments, buffers, strict=True):
        replay.make(segment, memoryview(buffer))
    return buffers


def golden_with(**changes):
    start = len(golden.PATCH) - 4 - int.from_bytes(golden.PATCH[-4:], "little")
    index = msgpack.packb(msgpack.unpackb(golden.PATCH[start:-4]) | changes)
    return golden.PATCH[:start] + index + len(index).to_bytes(4, "little")


def numbers(*values):
    return zstandard.compress(bytes(value >> at & 255 for at in (0, 8, 16, 24) for value in values))


def test_the_golden_patch_is_read():
    patch = read(golden.PATCH)
    assert (patch.base, patch.target) == (golden.STATE, TARGET.state)
    assert patch.layout_after(BASE.layout.encoded) == TARGET.layout.encoded
    assert [patch.base_of(number) for number in range(patch.segments)] == [NO_BASE, 0, 1]
    assert replayed(golden.PATCH) == NEW


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(-1, 70_000), st.sampled_from([0, 1, 300, 70_000]))))
def test_an_index_gives_back_each_base_payload_and_check(entries):
    payloads = [bytes([number % 256]) * size for number, (_, size) in enumerate(entries)]
    files = [File(f"{number:04}", 1, b"") for number in range(len(entries))]
    target = manifest_of([*files, File("empty", 0, b"")], payloads)
    index = encode_index(BASE, target, [base for base, _ in entries], list(map(len, payloads)))
    patch = read(MAGIC + b"".join(payloads) + index)
    assert patch.layout_after(BASE.layout.encoded) == target.layout.encoded
    for number, payload in enumerate(payloads):
        assert (patch.base_of(number), patch.payload(number)) == (entries[number][0], payload)
        assert patch.changes(number) == bool(payload)
        assert not payload or patch.check(number) == hash_of(payload)[:4]


@pytest.mark.parametrize("number", [-1, 3])
def test_a_segment_that_the_index_lacks_is_refused(number):
    with pytest.raises(BadDataError):
        read(golden.PATCH).base_of(number)


def test_an_ordinary_step_carries_no_layout_and_no_shifts():
    index = msgpack.unpackb(encode_index(BASE, BASE, [0, 1], [0, 0])[:-4])
    assert list(index) == ["format", "base", "target", "sizes", "checks"]


def test_an_enclosed_manifest_is_given_back_and_is_otherwise_absent():
    enclosing = read(MAGIC + encode_index(BASE, BASE, [0, 1], [0, 0], enclosed=BASE))
    assert enclosing.base_manifest().encode() == golden.MANIFEST
    assert read(golden.PATCH).base_manifest() is None


@pytest.mark.parametrize(
    "frame",
    [zstandard.compress(TARGET.encode()), zstandard.compress(b"junk"), golden.MANIFEST],
    ids=["of another state", "no manifest", "not zstd"],
)
def test_an_enclosed_manifest_that_is_not_the_bases_is_refused(frame):
    with pytest.raises(BadDataError, match="malformed"):
        read(golden_with(manifest=frame)).base_manifest()


def test_an_index_follows_the_rule_for_unknown_keys():
    assert replayed(golden_with(hint=1, sizes=numbers(3, 0, 9), shifts=numbers(-1, -1, -1))) == NEW
    with pytest.raises(NewerFormatError):
        read(golden_with(hint=1, requires=["hint"]))


@pytest.mark.parametrize(
    "changes",
    [
        {"sizes": numbers(3, 0, 8)},
        {"sizes": numbers(3, -1, 10), "checks": bytes(12)},
        {"sizes": zstandard.compress(bytes(5))},
        {"sizes": b"no frame"},
        {"checks": bytes(4)},
        {"shifts": numbers(-1, -1)},
        {"layout": b"\x28\xb5\x2f\xfd\xe0" + (1 << 50).to_bytes(8, "little") + b"\1\0\0"},
    ],
    ids=["short", "negative", "ragged", "not zstd", "checks", "shifts", "vast layout"],
)
def test_an_index_that_does_not_add_up_is_malformed(changes):
    with pytest.raises(BadDataError, match="A patch is malformed"):
        replayed(golden_with(**changes))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"base": bytes(32)}, "does not start from"),
        ({"shifts": numbers(-1, -1, 0)}, "base does not have"),
        ({"shifts": numbers(-1, -3, -1)}, "base does not have"),
        ({"shifts": numbers(-1, 0, -1)}, "base does not have"),
        ({"shifts": numbers(-1, -2, -1)}, "does not match its hash"),
        ({"checks": bytes(8)}, "does not match its hash"),
    ],
    ids=["other state", "past the end", "before the start", "other size", "no source", "checks"],
)
def test_a_patch_that_does_not_fit_its_base_is_refused(changes, fault):
    with pytest.raises(BadDataError, match=fault):
        replayed(golden_with(**changes))


@pytest.mark.parametrize("segments", [2, 4, 100_000])
def test_a_layout_with_more_or_fewer_segments_than_the_index_is_refused_uncut(segments):
    layout = zstandard.compress(raw_layout((b"a", segments * limits.SEGMENT_BYTES, b"")))
    patch = read(golden_with(layout=layout))
    with allocating_under(1 << 20), pytest.raises(BadDataError, match="one entry for each segment"):
        Replay(BASE, None, [patch])


def test_a_frame_that_is_larger_than_any_layout_is_not_unpacked():
    patch = read(golden_with(layout=zstandard.compress(bytes(105_000_000))))
    with pytest.raises(BadDataError, match="malformed"):
        patch.layout_after(BASE.layout.encoded)


def test_a_mutated_patch_is_refused_or_gives_the_right_bytes():
    for data in mutations(golden.PATCH, 1000):
        try:
            assert replayed(data) == NEW
        except (BadDataError, NewerFormatError):
            continue


def test_a_vast_index_is_read_only_if_its_bulk_is_bytes():
    assert replayed(golden_with(later=bytes(5_000_000), more=[1, {"a": 2}])) == NEW
    data = golden_with(later=[[]] * 5_000_000)
    with allocating_under(4_000_000), pytest.raises(BadDataError, match="malformed"):
        read(data)


def test_a_vast_layout_is_unpacked_only_if_it_is_a_list_of_files():
    sound = raw_layout((b"a", 0, b""), (b"b", 5_000_008, b"{}".ljust(5_000_000)))
    assert read(golden_with(layout=zstandard.compress(sound))).layout_after(b"") == sound
    patch = read(golden_with(layout=zstandard.compress(bytes(5_000_000))))
    with allocating_under(1_000_000), pytest.raises(BadDataError, match="file named"):
        patch.layout_after(b"")


def test_a_segment_needs_a_payload_or_a_base():
    read(golden.PATCH).check_bases(2)
    for patch, segments in (golden.PATCH, 0), (golden_with(shifts=numbers(-1, -2, -1)), 2):
        with pytest.raises(BadDataError, match="malformed"):
            read(patch).check_bases(segments)
