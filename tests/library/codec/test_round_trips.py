import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from library.codec.samples import (
    DTYPES,
    applied,
    edge_cases,
    noise,
    repeatable,
    training_step,
    versions,
    view,
    word_type,
)
from pulsenet._codec import decode, encode, pack, trace
from pulsenet._format.dtypes import BITS
from pulsenet._format.limits import SEGMENT_BYTES


def changed_elements(old, new, dtype):
    bits = BITS.get(dtype, 8)
    flips = np.unpackbits((old ^ new).view(np.uint8), bitorder="little")
    return np.pad(flips, (0, -flips.size % bits)).reshape(-1, bits).any(axis=1).sum()


@pytest.mark.parametrize("dtype", DTYPES)
@settings(repeatable, max_examples=40)
@given(data=st.data())
def test_a_patch_is_exact_counts_its_changes_and_is_no_larger_than_an_anchor(dtype, data):
    old, new = data.draw(versions(dtype))
    inputs = old.tobytes(), new.tobytes()
    patch, changed = encode(view(old), view(new), dtype)
    anchor = pack(view(new), dtype)

    assert (old.tobytes(), new.tobytes()) == inputs
    assert applied(patch, old).tobytes() == applied(anchor, ~new).tobytes() == new.tobytes()
    assert changed == changed_elements(old, new, dtype)
    assert len(patch) <= len(anchor) <= new.nbytes + 1

    indices, before, after = trace(patch, view(traced := old.copy()), old.itemsize)
    assert np.array_equal(indices, np.flatnonzero(old != new)) and np.array_equal(traced, new)
    assert np.array_equal(before, old[indices]) and np.array_equal(after, new[indices])


@pytest.mark.parametrize("dtype", DTYPES)
@settings(repeatable, max_examples=10)
@given(data=st.data())
def test_a_segment_may_lie_at_an_odd_address_as_in_a_mapped_file(dtype, data):
    old, new = data.draw(versions(dtype))
    moved = memoryview(bytearray(b"?" + old.tobytes()))[1:]
    patch, changed = encode(moved, view(new), dtype)
    assert (patch, changed) == encode(view(old), view(new), dtype)
    decode(patch, moved)
    assert moved == new.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_denormals_and_nans_turn_into_each_other(dtype):
    rng = np.random.default_rng(0)
    old = np.concatenate([edge_cases(rng, dtype, 2001), noise(rng, dtype, 20_000)])
    new = np.concatenate([edge_cases(rng, dtype, 2001), old[2001:]])
    patch, _ = encode(view(old), view(new), dtype)
    assert len(patch) < new.nbytes / 2
    assert np.array_equal(applied(patch, old), new)


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F8_E4M3", "I64", "F6_E2M3", None])
@pytest.mark.parametrize("every", [1, 3, 1000])
def test_the_largest_segment_survives(dtype, every):
    rng = np.random.default_rng(0)
    old = noise(rng, dtype, SEGMENT_BYTES // word_type(dtype).itemsize)
    new = old.copy()
    new[::-every] = noise(rng, dtype, new[::every].size)
    assert np.array_equal(applied(encode(view(old), view(new), dtype)[0], old), new)


def before_a_guard_page(data):
    """Copy bytes to where touching the next one kills the process."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    guard = np.frombuffer(pages, np.uint8).ctypes.data + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    place = memoryview(pages)[mmap.PAGESIZE - len(data) : mmap.PAGESIZE]
    place[:] = data
    return place


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F8_E5M2", "I64"])
def test_nothing_past_the_end_of_a_buffer_is_touched(dtype):
    for size in range(1, 131):
        old = noise(np.random.default_rng(size), dtype, size)
        new = old.copy()
        new[-1] ^= 1
        segment = before_a_guard_page(view(old))
        patch, _ = encode(segment, before_a_guard_page(view(new)), dtype)
        decode(before_a_guard_page(patch), segment)
        assert segment == view(new)


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F64"])
@pytest.mark.parametrize("rate", [1e-5, 1e-2])
def test_buffers_may_be_unaligned_or_read_only(dtype, rate):
    old, new = (memoryview(b"x" + words.tobytes())[1:] for words in training_step(40_000, rate))
    segment = memoryview(bytearray(old.obj))[1:]
    decode(encode(old, new, dtype)[0], segment)
    assert segment == new


def test_threads_do_not_disturb_each_other():
    def round_trip(pair):
        patch, _ = encode(*map(view, pair), "BF16")
        return np.array_equal(applied(patch, pair[0]), pair[1])

    pairs = [training_step(200_000, rate) for rate in (1e-6, 1e-5, 1e-3, 1e-2)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, pairs * 20))


def test_segments_of_different_lengths_are_not_compared():
    with pytest.raises(ValueError, match="Cannot compare"):
        encode(memoryview(bytes(256)), memoryview(bytes(2)), "BF16")
