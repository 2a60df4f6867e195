"""Convert floats to another width, with the bits that torch gives.

Like torch, it goes by way of FP32, and rounds to the nearest value, with ties to even. Torch's
NaNs differ between devices, and these are those of its vector code on x86.
"""

import numpy as np
from numpy.typing import NDArray

_IN_NUMPY = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_QUIET = 1 << 22  # The bit of a NaN that hardware sets when it converts one.


def convert(old: memoryview, old_dtype: str, new: memoryview, new_dtype: str) -> None:
    with np.errstate(all="ignore"):
        values = _as_fp32(old, old_dtype)
        bits = values.view("<u4")
        nans = np.flatnonzero(np.isnan(values))
        if new_dtype == "BF16":
            halves = np.frombuffer(new, "<u2")
            halves[:] = _rounded_to_high_half(bits)
            halves[nans] = 0x7FC0 if old_dtype == "F16" else 0xFFFF
        elif new_dtype == "F16":
            np.frombuffer(new, "<f2")[:] = values
            quiet = bits[nans] | _QUIET
            np.frombuffer(new, "<u2")[nans] = quiet >> 16 & 0x8000 | quiet >> 13 & 0x7FFF
        else:
            words = np.frombuffer(new, "<u4")
            words[:] = bits
            words[nans] |= 0 if old_dtype == "BF16" else _QUIET


def _as_fp32(data: memoryview, dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        widened: NDArray[np.uint32] = np.frombuffer(data, "<u2").astype(np.uint32) << np.uint32(16)
        return widened.view(np.float32)
    return np.asarray(np.frombuffer(data, _IN_NUMPY[dtype]), np.float32)


def _rounded_to_high_half(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    rounded = bits >> np.uint32(16)
    rounded &= 1  # A tie carries only into an odd half.
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded
