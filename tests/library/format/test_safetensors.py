import json

import numpy as np
import pytest
import safetensors.numpy

from allocation import allocating_under
from library.format.samples import HEADER, mutations
from pulsenet._errors import BadDataError
from pulsenet._format.safetensors import Tensor, build_header, metadata, parse_header


def header(**tensors):
    keys = "dtype", "shape", "data_offsets"
    entries = {name: dict(zip(keys, entry, strict=False)) for name, entry in tensors.items()}
    return json.dumps(entries).encode()


def test_tensors_are_listed_in_file_order():
    encoded = header(
        last=("F4", [2, 3], [4, 7]), empty=("I64", [3, 0], [4, 4]), scalar=("F32", [], [0, 4])
    )
    tensors = parse_header(encoded + b"   ", 7)
    assert tensors == [
        Tensor("scalar", "F32", (), 0, 4),
        Tensor("empty", "I64", (3, 0), 4, 0),
        Tensor("last", "F4", (2, 3), 4, 3),
    ]
    assert [tensor.weights for tensor in tensors] == [1, 0, 6]


def test_what_the_safetensors_library_writes_is_read():
    arrays = {kind: np.arange(6).astype(kind).reshape(2, 3) for kind in "?bBhHiIqQefd"}
    data = safetensors.numpy.save(arrays, {"format": "np"})
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = parse_header(data[8:start], len(data) - start)
    assert {t.name: data[start + t.offset :][: t.size] for t in tensors} == {
        name: array.tobytes() for name, array in arrays.items()
    }
    assert metadata(data[8:start]) == {"format": "np"}


def test_a_built_header_is_aligned_and_read_by_the_safetensors_library():
    built = build_header([Tensor("embed", "U8", (3,), 0, 3)], {"head": "embed"})
    loaded = safetensors.numpy.load(len(built).to_bytes(8, "little") + built + b"abc")
    assert loaded["embed"].tobytes() == b"abc"
    assert len(built) % 8 == 0
    assert metadata(built) == {"head": "embed", "format": "pt"}


@pytest.mark.parametrize("encoded", [b"{}", b'{"__metadata__":null}', b'{"__metadata__":{"a":1}}'])
def test_metadata_that_is_absent_or_odd_is_no_fault(encoded):
    assert (parse_header(encoded, 0), metadata(encoded)) == ([], {})


@pytest.mark.parametrize(
    ("encoded", "size", "fault"),
    [
        (HEADER, 7, "is truncated"),
        (HEADER, 9, "has trailing bytes"),
        (header(a=("U8", [2], [0, 2]), b=("U8", [2], [1, 3])), 4, "'b' overlaps"),
        (header(a=("U8", [2], [1, 3])), 2, "follows a gap"),
        (header(a=("F128", [1], [0, 16])), 16, "unknown dtype 'F128'"),
        (header(a=("F32", [2], [0, 4])), 4, "do not fit"),
        (header(a=("F4", [3], [0, 2])), 2, "do not fit"),
        (header(a=("U8", [2], [2, 0])), 2, "do not fit"),
        (header(a=("U8", [-1, -2], [0, 2])), 2, "malformed"),
        (header(a=("U8", [1] * 65, [0, 1])), 1, "malformed"),
        (header(a=("U8", [1])), 1, "malformed"),
        (b"[]", 0, "malformed"),
        (b'{"\xff":{}}', 0, "malformed"),
        pytest.param(b'{"a":' + b"[" * 100_000, 0, "malformed", id="deep"),
    ],
)
def test_a_bad_header_is_refused_with_its_fault(encoded, size, fault):
    with pytest.raises(BadDataError, match=fault):
        parse_header(encoded, size)


@pytest.mark.parametrize(
    "entry", [("U8" * 5000, [], [0, 1]), ("U8", [2], [0, 1]), ("U8", [1], [1, 2])]
)
def test_an_error_does_not_repeat_a_long_name(entry):
    with pytest.raises(BadDataError, match=r"^.{,300}$"):
        parse_header(header(**{"a" * 10_000: entry}), 1)


def test_a_header_that_is_cut_short_is_refused_before_its_tensors_are_listed():
    encoded = header(**{str(number): ("U8", [0], [0, 0]) for number in range(10_000)})[:-1]
    with allocating_under(100_000), pytest.raises(BadDataError, match="malformed"):
        parse_header(encoded, 0)


def test_a_mutated_header_is_refused_or_still_covers_the_data():
    for data in mutations(HEADER):
        try:
            tensors = parse_header(data, 8)
        except BadDataError:
            continue
        assert sum(tensor.size for tensor in tensors) == 8
