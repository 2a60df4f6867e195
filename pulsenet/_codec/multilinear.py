"""The fingerprint that a device can check, at several times NumPy's speed."""

import numpy as np
from numba import types

from pulsenet._codec.jit import Array, i64, kernel
from pulsenet._format.fingerprint import keys

_WORDS = types.Array(types.int32, 1, "C", readonly=True)


def fingerprint(data: memoryview) -> int:
    count = len(data) // 4
    total = _dot(np.frombuffer(data, "<i4", count), keys())
    if rest := data[4 * count :]:
        total += int.from_bytes(rest, "little") * int(keys()[count])
    return total % 2**64


@kernel((_WORDS, _WORDS))
def _dot(words: Array, factors: Array) -> int:
    total = 0
    for i in range(words.size):
        total += i64(words[i]) * i64(factors[i])
    return total
