"""Count the weights that have become NaN or infinite, from their bits."""

import numpy as np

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
_ONLY = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}  # These have just one.


def count_new(dtype: str | None, new: memoryview, old: memoryview | None = None) -> int:
    if dtype is None or not (dtype in _LOWEST or dtype in _ONLY):
        return 0
    width = dtypes.BITS[dtype] // 8
    bits, sign = np.frombuffer(new, f"<u{width}"), 1 << 8 * width - 1
    if dtype in _ONLY:
        found = bits == _ONLY[dtype]
    elif bits.max() < sign + _LOWEST[dtype] and bits.view(f"<i{width}").max() < _LOWEST[dtype]:
        return 0  # As nearly always, and two maxima need no scratch memory.
    else:
        found = bits & sign - 1 >= _LOWEST[dtype]
    if old is not None:
        found &= bits != np.frombuffer(old, bits.dtype)
    return int(np.count_nonzero(found))
