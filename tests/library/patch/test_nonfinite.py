import pytest
import torch

from pulsenet._patch.nonfinite import count_new

DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@pytest.mark.parametrize(("name", "dtype"), DTYPES.items())
def test_it_agrees_with_torch_on_every_sign_and_exponent(name, dtype):
    width = dtype.itemsize
    tops = range(256) if width == 1 else [top for top in range(1 << 16) if top & 0x7800 == 0x7800]
    lowest = [(top << 8 * max(width - 2, 0)).to_bytes(width, "little") for top in tops]
    values = torch.frombuffer(bytearray(b"".join(lowest)), dtype=dtype)
    expected = (~values.double().isfinite()).tolist()
    assert [count_new(name, memoryview(each)) for each in lowest] == expected
    assert count_new(name, memoryview(b"".join(lowest))) == sum(expected) > 0


@pytest.mark.parametrize("dtype", [None, "I16", "U8"])
def test_other_bytes_are_always_finite(dtype):
    assert count_new(dtype, memoryview(b"\xff" * 8)) == 0
