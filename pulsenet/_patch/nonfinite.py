"""Count the weights that have become NaN or infinite, from their bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsenet._format import dtypes

# The lowest bit pattern, without its sign, that is not a finite number.
_LOWEST = {
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
    "F16": 0x7C00,
    "BF16": 0x7F80,
    "F32": 0x7F80_0000,
    "F64": 0x7FF0 << 48,
}
_ONLY = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}  # These have a single NaN.
_WORDS = {8 * n: (np.dtype(f"<u{n}"), np.dtype(f"<i{n}"), 1 << 8 * n - 1) for n in (1, 2, 4, 8)}
_SMALL = 1 << 15  # Up to this many words, `max` takes longer to start than `argmax` to finish.


def count_new(dtype: str | None, new: memoryview, old: memoryview | None = None) -> int:
    """How many weights of `new` are NaN or infinite, and differ from `old`."""
    if dtype is None or not (dtype in _LOWEST or dtype in _ONLY):
        return 0
    unsigned, signed, sign = _WORDS[dtypes.BITS[dtype]]
    bits = np.frombuffer(new, unsigned)
    if dtype in _ONLY:
        found = bits == _ONLY[dtype]
    elif _largest(bits) < sign + _LOWEST[dtype] and _largest(bits.view(signed)) < _LOWEST[dtype]:
        return 0  # The usual case, and two maxima need no scratch memory.
    else:
        found = bits & sign - 1 >= _LOWEST[dtype]
    if old is not None:
        found &= bits != np.frombuffer(old, bits.dtype)
    return int(np.count_nonzero(found))


def _largest(words: NDArray[Any]) -> int:
    return int(words.item(words.argmax()) if words.size <= _SMALL else words.max())
