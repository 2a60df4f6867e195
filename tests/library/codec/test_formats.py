"""The formats are promised to last. A failure here means that old payloads no longer decode."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from library.codec import reference
from library.codec.samples import (
    applied,
    noise,
    repeatable,
    training_step,
    versions,
    view,
    word_type,
)
from pulsenet._codec import encode, pack, payloads, sparse

SPARSE = {
    "BF16": "30ccff1c96fc005c505a33529ab0728c30a6514430db66005751510100077b",
    "F16": "310c09192cf97fbe05c0431151ee949313194204139303102a5400c0d80a",
    "F32": "32ccff1c96fc005c505a33529ab0728c30a6514430db66005e05544005000000fc73a43a",
    "F8_E4M3": "33001348c1921f2a14231e608534f8ea7054823250c4878513321858",
    "F8_E4M3FNUZ": "33001348c1921f2a14231e608534f8ea7054823250c4878513321858",
    "F8_E5M2": "340c09192cf97fbe05c0431151ee949313194204139303d58a05",
    "F8_E5M2FNUZ": "340c09192cf97fbe05c0431151ee949313194204139303d58a05",
    "F8_E8M0": "35ceff7f003628ad192947a83946e6992e2232ddb680de7b0f32",
}
# zstd may write other frames one day, so these are only read.
PLANES = {
    "U8": (
        "1014000028b52ffd20405d000018fbfbfa0200a01122c002",
        "2014000028b52ffd20405d0000180505fa0200a01122c002",
    ),
    "U16": (
        (
            "1114000028b52ffd20405d000018fbfbfa0200a01122c00214000028b52ffd20405d000018ffff0e0200a0"
            "1122c002"
        ),
        (
            "2114000028b52ffd20405d0000180505fa0200a01122c00214000028b52ffd20405d00001800000e0200a0"
            "1122c002"
        ),
    ),
    "U32": (
        (
            "1214000028b52ffd20405d000018fbfbfa0200a01122c00214000028b52ffd20405d000018ffff0e0200a0"
            "1122c00214000028b52ffd20405d000018ffff0c0200a01122c00214000028b52ffd20405d000018ffff0a"
            "0200a01122c002"
        ),
        (
            "2214000028b52ffd20405d0000180505fa0200a01122c00214000028b52ffd20405d00001800000e0200a0"
            "1122c00214000028b52ffd20405d00001800000c0200a01122c00214000028b52ffd20405d00001800000a"
            "0200a01122c002"
        ),
    ),
    "U64": (
        (
            "1314000028b52ffd20405d000018fbfbfa0200a01122c00214000028b52ffd20405d000018ffff0e0200a0"
            "1122c00214000028b52ffd20405d000018ffff0c0200a01122c00214000028b52ffd20405d000018ffff0a"
            "0200a01122c00214000028b52ffd20405d000018ffff080200a01122c00214000028b52ffd20405d000018"
            "ffff060200a01122c00214000028b52ffd20405d000018ffff040200a01122c00214000028b52ffd20405d"
            "000018ffff020200a01122c002"
        ),
        (
            "2314000028b52ffd20405d0000180505fa0200a01122c00214000028b52ffd20405d00001800000e0200a0"
            "1122c00214000028b52ffd20405d00001800000c0200a01122c00214000028b52ffd20405d00001800000a"
            "0200a01122c00214000028b52ffd20405d0000180000080200a01122c00214000028b52ffd20405d000018"
            "0000060200a01122c00214000028b52ffd20405d0000180000040200a01122c00214000028b52ffd20405d"
            "0000180000020200a01122c002"
        ),
    ),
}


def golden_versions(dtype):
    scrambled = np.arange(1, 201, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    old = (scrambled >> np.uint64(64 - 8 * word_type(dtype).itemsize)).astype(word_type(dtype))
    new = old.copy()
    new[::17] += 1
    new[5::50] -= 12
    new[199] = ~old[199]
    return old, new


def golden_ramp(dtype):
    return (np.arange(64) // 32 * 0x0102030405060780 - 3).astype(word_type(dtype))


def assert_matches_the_reference(old, new, dtype):
    expected = reference.encode(old, new, dtype)
    if coded := sparse.encode(old, new, payloads._WORD_FORMATS[expected[0]]):
        assert b"".join(coded[0]) == expected[1:]
    assert np.array_equal(applied(expected, old), new)
    assert np.array_equal(reference.decode(expected, old), new)


@pytest.mark.parametrize("dtype", reference.FLOATS)
@settings(repeatable, max_examples=40)
@given(data=st.data())
def test_the_kernels_match_the_reference(dtype, data):
    old, new = data.draw(versions(dtype))
    assume((old != new).any())
    assert_matches_the_reference(old, new, dtype)


@pytest.mark.parametrize("changes", [32767, 32768, 32769, 32850, 70_000])
def test_parts_end_where_the_reference_ends_them(changes):
    old, new = training_step(200_001, 5e-5)
    last = np.flatnonzero(old != new)[changes - 1]
    new[last + 1 :] = old[last + 1 :]
    assert encode(view(old), view(new), "BF16") == (reference.encode(old, new, "BF16"), changes)
    assert_matches_the_reference(old, new, "BF16")


@pytest.mark.parametrize("dtype", SPARSE)
def test_golden_sparse_payloads(dtype):
    old, new = golden_versions(dtype)
    assert np.array_equal(applied(bytes.fromhex(SPARSE[dtype]), old), new)
    assert encode(view(old), view(new), dtype)[0].hex() == SPARSE[dtype]


@pytest.mark.parametrize("dtype", PLANES)
def test_golden_plane_payloads(dtype):
    alone, differences = map(bytes.fromhex, PLANES[dtype])
    old, ramp = golden_versions(dtype)[0][:64], golden_ramp(dtype)
    assert np.array_equal(applied(alone, old), ramp)
    assert np.array_equal(applied(differences, old), old + ramp)


@pytest.mark.parametrize("size", [1, 63, 64, 65, 5000])
@pytest.mark.parametrize("share", [0, 0.05, 1])
def test_thin_planes_match_the_reference(size, share):
    rng = np.random.default_rng(size)
    old = noise(rng, "U16", size)
    steps = noise(rng, "U16", size) // 2 * (rng.random(size) < share)
    planes = view(2 * steps)[::2], view(2 * steps)[1::2]
    payload = b"\x21" + b"".join(reference.thin(np.array(plane)) for plane in planes)
    assert np.array_equal(applied(payload, old), old + steps)


def test_golden_raw_and_unchanged_payloads():
    assert pack(memoryview(b"abcd"), "F32") == b"\x00abcd"
    assert encode(memoryview(b"abcd"), memoryview(b"abcd"), "F32") == (b"\x01", 0)


def test_the_examples_in_the_format_document():
    old = np.array([0x3F80, 0x3F00, 0x3F80, 0x3F80], np.uint16)
    new = np.array([0x3F80, 0x3F00, 0x3F80, 0x3F7F], np.uint16)
    assert encode(view(old), view(new), "BF16")[0].hex(" ") == "30 70 24 bd ff 3f"
    assert applied(bytes.fromhex("11 010000 01 010000 7f"), old[:1]) == 0xBF80
    assert applied(bytes.fromhex("21 010000 03 010000 00"), old[:1]) == 0x3F7E
    thin = bytes.fromhex("20 ffffff 080000 0500000000000000 020000 0203")
    assert applied(thin, np.full(3, 7, np.uint8)).tolist() == [8, 7, 5]
