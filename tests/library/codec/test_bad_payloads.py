import contextlib
import tracemalloc

import numpy as np
import pytest
import zstandard

from library.codec import reference
from library.codec.reference import THIN, _gamma, _golomb, _near, stored
from library.codec.samples import applied, training_step, view
from pulsenet._codec import decode, encode, pack
from pulsenet._errors import BadDataError, NewerFormatError

CODECS = [0x00, 0x01, *range(0x10, 0x14), *range(0x20, 0x24), *range(0x30, 0x36)]
OLD, NEW = training_step(1004, 2e-5)
PAYLOADS = {
    **{
        dtype: encode(view(OLD), view(NEW), dtype)[0] for dtype in ("BF16", "F32", "F8_E4M3", "I16")
    },
    "planes": pack(view(NEW), "BF16"),
    "thin": b"\x21" + b"".join(reference.thin(plane) for plane in (OLD ^ NEW).view("2u1").T),
    "raw": b"\x00" + NEW.tobytes(),
}


def decode_or_refuse(payload, size=OLD.nbytes):
    room = bytearray(b"\xaa" * 256 + OLD.tobytes()[:size] + b"\xaa" * 256)
    with contextlib.suppress(BadDataError, NewerFormatError):
        decode(payload, memoryview(room)[256:-256])
    assert room[:256] == room[-256:] == b"\xaa" * 256


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_truncated_or_extended_payload_is_refused(name):
    payload = PAYLOADS[name]
    for bad in [
        *(payload[:end] for end in range(len(payload))),
        payload + b"\0",
        payload + b"\xff",
    ]:
        with pytest.raises(BadDataError):
            applied(bad, OLD)


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_mutated_payload_decodes_or_is_refused(name):
    rng = np.random.default_rng(0)
    for _ in range(2000):
        payload = np.frombuffer(PAYLOADS[name], np.uint8).copy()
        start, length = rng.integers(payload.size), rng.choice([1, 1, 2, 8])
        payload[start : start + length] = rng.choice([0, 0xFF, rng.integers(256)])
        decode_or_refuse(payload.data)


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_payload_for_another_size_decodes_or_is_refused(name):
    for size in range(1, OLD.nbytes, 3):
        decode_or_refuse(PAYLOADS[name], size)


@pytest.mark.parametrize("codec", CODECS)
def test_noise_decodes_or_is_refused(codec):
    rng = np.random.default_rng(codec)
    for _ in range(300):
        bits = rng.random(8 * rng.integers(100)) < rng.random()
        decode_or_refuse(bytes([codec]) + np.packbits(bits).tobytes())


def test_an_unknown_codec_asks_for_an_upgrade():
    for codec in set(range(256)) - set(CODECS):
        with pytest.raises(NewerFormatError):
            applied(bytes([codec, 0, 0]), OLD)


ONE_CHANGE = _near(1, 0, 1)
ONE_ULP_UP = _near(0, 0, 1) + "0" + "1" + _gamma(0)
NO_OTHER_CLASS = _near(0, 1, 1) + "1" * 14


def gap(number):
    return "0" + _near(0, 0, 2) + _golomb(number, 1)


@pytest.mark.parametrize(
    ("bits", "reason"),
    [
        (_near(reference.PART_CHANGES + 64, 0, 1), "out of range"),
        (_near(-1, 0, 1), "out of range"),
        (ONE_CHANGE + "0" + _near(60, 0, 2), "out of range"),
        (ONE_CHANGE + gap(0) + _near(32, 0, 1), "out of range"),
        (ONE_CHANGE + gap(1 << 31), "too large"),
        (ONE_CHANGE + "1" + _gamma(1 << 32), "too large"),
        (ONE_CHANGE + "1" + _gamma(1), "too many exceptions"),
        (_near(3, 0, 1) + "1" + _gamma(1) + _golomb(3, 2), "past the end of its list"),
        (ONE_CHANGE + gap(100) + ONE_ULP_UP + NO_OTHER_CLASS, "more changes than"),
        ("1" * 15 + ONE_CHANGE + gap(0) + ONE_ULP_UP, "past the end of its base"),
    ],
)
def test_each_bound_of_a_sparse_payload_is_checked(bits, reason):
    body = np.packbits(np.array(list(bits), np.uint8), bitorder="little").tobytes()
    with pytest.raises(BadDataError, match=reason):
        applied(b"\x30\x00" + body, np.full(100, 0x3F80, np.uint16))


@pytest.mark.parametrize(
    ("marks", "others", "reason"),
    [
        (1 << 100, stored(b"a"), "past its end"),
        (0b11, stored(b"a"), "damaged"),
        (0b11, stored(b"abc"), "longer"),
        (0b11, b"", "ends inside"),
        (0b11, THIN + stored(bytes(8)) + stored(b""), "ends inside"),
    ],
)
def test_each_bound_of_a_thin_plane_is_checked(marks, others, reason):
    payload = b"\x20" + THIN + stored(marks.to_bytes(16, "little")) + others
    with pytest.raises(BadDataError, match=reason):
        applied(payload, np.zeros(100, np.uint8))


@pytest.mark.parametrize("declares_its_size", [True, False])
def test_a_zstd_bomb_is_refused_without_memory_being_set_aside(declares_its_size):
    frame = zstandard.ZstdCompressor(write_content_size=declares_its_size).compress(bytes(32 << 20))
    payload = b"\x10" + len(frame).to_bytes(3, "little") + frame
    applied(PAYLOADS["planes"], OLD)  # This sets the thread's scratch aside.
    tracemalloc.start()
    try:
        with pytest.raises(BadDataError, match="byte plane"):
            applied(payload, OLD)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("sizes", [[99], [101], [50, 50]])
def test_a_plane_must_be_one_frame_of_the_exact_size(sizes):
    frames = b"".join(zstandard.compress(bytes(size)) for size in sizes)
    with pytest.raises(BadDataError, match="byte plane"):
        applied(b"\x10" + len(frames).to_bytes(3, "little") + frames, np.zeros(100, np.uint8))
