import os

import pytest

from checkpoints import flip_byte, write_safetensors
from library.format.samples import HEADER
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import limits

WHOLE = len(HEADER).to_bytes(8, "little") + HEADER + b"8 bytes."


@pytest.fixture
def path(tmp_path):
    write_safetensors(path := tmp_path / "a.safetensors", {"w": ("U8", [4], b"abcd")})
    os.utime(path, (1, 1))  # So that a later write shows, however coarse the clock.
    return path


@pytest.fixture
def source(path):
    with open_all({path.name: path}) as descriptors:
        yield Source(descriptors)


def read_all(source):
    source.read(source.layout.segments[0], memoryview(buffer := bytearray(4)))
    source.check_unchanged()
    return buffer


@pytest.mark.parametrize("rotate", [os.unlink, lambda path: path.rename(path.with_name("old"))])
def test_a_checkpoint_that_is_rotated_away_is_still_read(path, source, rotate):
    rotate(path)
    write_safetensors(path, {"w": ("U8", [4], b"next")})
    assert read_all(source) == b"abcd"


@pytest.mark.parametrize("change", [lambda path: flip_byte(path, 70), lambda p: os.truncate(p, 20)])
def test_a_file_that_changes_while_it_is_read_is_refused(path, source, change):
    change(path)
    with pytest.raises(PulsenetError, match=r"a\.safetensors changed while it was read") as caught:
        read_all(source)
    assert not isinstance(caught.value, BadDataError)  # That would have the node repair itself.


def test_a_file_cut_at_any_length_is_called_truncated(path):
    for length in range(len(WHOLE)):
        path.write_bytes(WHOLE[:length])
        refused = pytest.raises(BadDataError, match=r"^a\.safetensors is not a valid.*truncated")
        with open_all({path.name: path}) as descriptors, refused:
            Source(descriptors)


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\3\4" + bytes(60), "does not start with a header"),
        (bytes(8) + b"{}", "does not start with a header"),
        (b"\xff" * 8 + b"{}", "passes the limit"),
        (WHOLE.replace(b"shape", b"shapo"), "header is malformed"),
        (WHOLE + b"\n", "trailing bytes"),
    ],
    ids=["pointer", "pickle", "no length", "vast", "malformed", "trailing"],
)
def test_a_file_that_is_not_safetensors_is_refused_with_its_fault(path, data, fault):
    path.write_bytes(data)
    with open_all({path.name: path}) as descriptors, pytest.raises(BadDataError, match=fault):
        Source(descriptors)


def test_the_limit_on_headers_is_for_all_files_together(path, monkeypatch):
    path.write_bytes(WHOLE)
    monkeypatch.setattr(limits, "HEADER_BYTES", 2 * len(HEADER))
    with open_all({f"{name}.safetensors": path for name in "ab"}) as descriptors:
        Source(descriptors)
        with pytest.raises(BadDataError, match=r"^c\.safetensors.*passes the limit"):
            Source(descriptors | {"c.safetensors": descriptors["a.safetensors"]})
