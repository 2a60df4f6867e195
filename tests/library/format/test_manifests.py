import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocation import allocating_under
from library.format import golden
from library.format.samples import CONFIG, WEIGHTS, hash_of, manifest_of, mutations, raw_layout
from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import limits
from pulsenet._format.layout import File, decode_layout, layout_of
from pulsenet._format.manifest import decode_manifest

SEGMENT = 4 << 20
UNSAFE = [
    "",
    ".",
    "..",
    "../a",
    "a/../../b",
    "/etc/a",
    "a//b",
    "a/",
    "./a",
    "a\0",
    "a\n",
    "é" * 513,
]


def weights_file(name, sizes):
    entries, end = {}, 0
    for number, size in enumerate(sizes):
        entries[f"t{number}"] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        end += size
    header = json.dumps(entries).encode()
    return File(name, 8 + len(header) + end, header)


def test_the_golden_manifest_is_written_and_read():
    assert manifest_of([WEIGHTS, CONFIG], [b"{}", b"old bits"]).encode() == golden.MANIFEST
    manifest = decode_manifest(golden.MANIFEST)
    assert manifest.state == golden.STATE == hash_of(golden.MANIFEST)
    assert manifest.layout.files == [CONFIG, WEIGHTS]
    assert (manifest.layout.dense_bytes, manifest.layout.weights) == (75, 4)
    assert manifest.find(hash_of(b"old bits"))[:4] == (1, "model.safetensors", 65, 8)
    assert manifest.find(hash_of(b"other")) is None


sizes = st.sampled_from([0, 1, SEGMENT - 1, SEGMENT, SEGMENT + 1]) | st.integers(0, 3 * SEGMENT)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(sizes, max_size=5), sizes)
def test_segments_cover_each_file_and_start_anew_with_each_tensor(tensor_sizes, other_size):
    layout = layout_of([File("b.txt", other_size, b""), weights_file("a", tensor_sizes)])
    ends = {file.name: len(file.prefix) for file in layout.files}
    for number, segment in enumerate(layout.segments):
        whole = segment.tensor.size if segment.tensor else other_size
        assert (segment.number, segment.offset) == (number, ends[segment.file])
        assert 0 < segment.size == min(SEGMENT, whole - segment.part * SEGMENT)
        ends[segment.file] += segment.size
    assert ends == {file.name: file.size for file in layout.files}


@pytest.mark.parametrize("name", UNSAFE, ids=lambda name: ascii(name[:12]))
def test_an_unsafe_name_is_refused_when_read(name):
    with pytest.raises(BadDataError, match="may not hold a file named"):
        decode_layout(raw_layout((name.encode(), 1, b"")))


@pytest.mark.parametrize("name", ["../a", "caf\udce9.txt", "a" * 70_000], ids=["up", "raw", "long"])
def test_an_unsafe_name_is_refused_when_written(name):
    with pytest.raises(BadDataError, match="may not hold a file named"):
        layout_of([File(name, 1, b"")])


@pytest.mark.parametrize("name", ["a/b/c.json", "..a", "a b", "模型.txt", "a" * 1024], ids=len)
def test_an_unusual_but_safe_name_is_kept(name):
    assert layout_of([File(name, 1, b"")]).files[0].name == name


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ([b"a", b"a.b", b"a/b/c"], "named 'a'"),
        ([b"a", b"a"], "repeated"),
        ([b"b", b"a"], "out of order"),
        ([b"\xff"], "malformed"),
        ([], "malformed"),
    ],
)
def test_names_that_make_no_folder_are_refused(names, fault):
    with pytest.raises(BadDataError, match=fault):
        decode_layout(raw_layout(*((name, 1, b"") for name in names)))


@pytest.mark.parametrize(
    ("limit", "files"),
    [
        ("FILES", lambda count: [File(f"f{number}", 0, b"") for number in range(count)]),
        (
            "TENSORS",
            lambda count: [weights_file("a", [0, 0]), weights_file("b", [0] * (count - 2))],
        ),
        (
            "HEADER_BYTES",
            lambda count: [File("a", 10, b"{}"), File("b", 6 + count, b"{}".ljust(count - 2))],
        ),
        ("SEGMENTS", lambda count: [File("a", 1, b""), File("b", (count - 1) * SEGMENT, b"")]),
    ],
)
def test_a_limit_may_be_reached_but_not_passed(monkeypatch, limit, files):
    monkeypatch.setattr(limits, limit, 5)
    layout_of(files(5))
    with pytest.raises(BadDataError, match="over the limit"):
        layout_of(files(6))


def test_an_absurd_size_is_refused_before_it_is_cut():
    with pytest.raises(BadDataError, match="over the limit"):
        layout_of([File("a", 2**64 - 1, b"")])


def test_segments_are_not_made_for_a_manifest_that_lacks_their_hashes():
    layout = raw_layout((b"a", 100_000 * SEGMENT, b""))
    with allocating_under(100_000), pytest.raises(BadDataError, match="number of hashes"):
        decode_manifest(golden.MANIFEST[:12] + len(layout).to_bytes(4, "little") + layout)


def test_deep_names_cost_no_more_than_their_length():
    encoded = raw_layout(*((b"%03d" % number + b"/a" * 500, 0, b"") for number in range(100)))
    with allocating_under(5 * len(encoded)):
        assert len(decode_layout(encoded).files) == 100


def test_names_that_only_start_alike_do_not_clash():
    names = ["a", "a.b/c", "a0", "a0b/c", "b/a/c"]
    assert [file.name for file in layout_of(File(name, 1, b"") for name in names).files] == names


def test_the_largest_layout_fits_in_a_manifest():
    names = limits.FILES * (14 + limits.FILE_NAME_BYTES)
    assert 16 + names + limits.HEADER_BYTES + 32 * limits.SEGMENTS <= limits.MANIFEST_BYTES


def test_a_newer_manifest_asks_for_an_upgrade():
    with pytest.raises(NewerFormatError):
        decode_manifest(b"pulseman\2\0\0\0 and anything at all")


def test_a_mutated_manifest_is_refused_or_named_by_its_own_bytes():
    for data in mutations(golden.MANIFEST):
        try:
            manifest = decode_manifest(data)
        except (BadDataError, NewerFormatError):
            continue
        assert manifest.state == hash_of(data)
        assert len(manifest.hashes) == 32 * len(manifest.layout.segments)
