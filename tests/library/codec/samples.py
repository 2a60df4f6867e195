"""Segments for the codec's tests, as arrays of bit patterns."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from library.codec.reference import FLOATS
from pulsenet import _codec
from pulsenet._format.dtypes import BITS

DTYPES = [*BITS, None]
SIZES = st.integers(1, 200) | st.sampled_from([63, 64, 65, 4096, 4097, 20_001])
SHARES = st.sampled_from([0, 0.002, 0.03, 0.3, 0.7, 0.95, 1])

repeatable = settings(derandomize=True, deadline=None, database=None)


def word_type(dtype):
    return np.dtype(f"u{max(BITS.get(dtype, 8) // 8, 1)}")


def view(words):
    return words.view(np.uint8).data


def noise(rng, dtype, size):
    return np.frombuffer(rng.bytes(size * word_type(dtype).itemsize), word_type(dtype)).copy()


def edge_cases(rng, dtype, size):
    """Signed zeros, denormals, infinities and NaNs with payloads, or the extremes of an integer."""
    sign = 1 << 8 * word_type(dtype).itemsize - 1
    _, shift, mask = FLOATS.get(dtype, (0, 0, 0))
    infinity = mask << shift & sign - 1
    magnitudes = [0, 1, (1 << shift) - 1, infinity, infinity | 1, sign - 1]
    return rng.choice(
        np.array([m | s for m in magnitudes for s in (0, sign)], word_type(dtype)), size
    )


def constant(rng, dtype, size):
    return noise(rng, dtype, 1).repeat(size)


def repeating(rng, dtype, size):
    return np.resize(noise(rng, dtype, int(rng.integers(2, 50))), size)


def bf16(values):
    return (values.astype(np.float32).view(np.uint32) + 0x8000 >> 16).astype(np.uint16)


def training_step(size, rate, seed=0):
    """The BF16 view of normal weights, before and after a normal step."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 0.02, size)
    return bf16(weights), bf16(weights + rng.normal(0, rate, size))


@st.composite
def versions(draw, dtype):
    """An old and a new segment, in which some words take a step or are replaced."""
    rng, size = np.random.default_rng(draw(st.integers(0, 1 << 32))), draw(SIZES)
    sources = st.sampled_from([noise, edge_cases, constant, repeating])
    old = draw(sources)(rng, dtype, size)
    if draw(st.booleans()):
        moved = draw(sources)(rng, dtype, size)
    else:
        steps = rng.geometric(draw(st.sampled_from([1, 0.9, 0.5, 0.01])), size)
        steps = steps * rng.choice([-1, 1], size) << draw(st.sampled_from([0, 0, 3, 16]))
        moved = old + steps.astype(old.dtype)
    new = np.where(rng.random(size) < draw(SHARES), moved, old)
    return (old, new) if draw(st.booleans()) else (new, old)


def applied(payload, old):
    words = old.copy()
    _codec.decode(payload, view(words))
    return words
