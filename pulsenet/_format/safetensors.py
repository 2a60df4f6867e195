"""The header of a safetensors file: eight bytes of length, then a JSON map of its tensors."""

import math
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec

from pulsenet._errors import BadDataError
from pulsenet._format import dtypes, limits
from pulsenet._format.messages import Count

SUFFIX = ".safetensors"
HEADER_LENGTH = struct.Struct("<Q")
METADATA = "__metadata__"


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # From the end of the header.
    size: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=limits.DIMENSIONS)]
    data_offsets: tuple[Count, Count]


class _Anything(msgspec.Struct):
    pass


_check_syntax = msgspec.json.Decoder(_Anything).decode  # Fast, since it builds nothing.
_read_map = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_entry = msgspec.json.Decoder(_Entry).decode


def parse_header(header: bytes, data_size: int) -> list[Tensor]:
    """List the tensors in file order. They must cover the `data_size` bytes exactly."""
    try:
        _check_syntax(header)
        entries = _read_map(header)
        entries.pop(METADATA, None)
        tensors = [_tensor(name, _read_entry(entry)) for name, entry in entries.items()]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadDataError(f"its header is malformed ({error})") from error

    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = 0
    for tensor in tensors:
        if tensor.offset != end:
            raise BadDataError(f"tensor {tensor.name[:200]!r} overlaps another or follows a gap")
        end += tensor.size
    check_size(end, data_size)
    return tensors


def check_size(end: int, data_size: int) -> None:
    """Raise unless the last tensor ends where its file does."""
    if end != data_size:
        fault = "is truncated" if end > data_size else "has trailing bytes"
        raise BadDataError(
            f"it {fault}: the header describes {end:,} bytes of tensors, and it has {data_size:,}"
        )


def misfit(name: str, dtype: str) -> BadDataError:
    """The error for a tensor whose size does not follow from its dtype and shape."""
    if dtype not in dtypes.BITS:
        return BadDataError(f"tensor {name[:200]!r} has the unknown dtype {dtype[:20]!r}")
    return BadDataError(f"the offsets of tensor {name[:200]!r} do not fit its shape and dtype")


def _tensor(name: str, entry: _Entry) -> Tensor:
    start, end = entry.data_offsets
    bits = dtypes.BITS.get(entry.dtype)
    if not bits or math.prod(entry.shape) * bits != (end - start) * 8:
        raise misfit(name, entry.dtype)
    return Tensor(name, *_shared(entry.dtype, entry.shape), start, end - start)


@lru_cache(maxsize=1024)
def _shared(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """One object for equal dtypes and shapes. A MoE has 100,000 tensors of a dozen kinds."""
    return dtype, shape


def metadata(header: bytes) -> dict[str, str]:
    try:
        return msgspec.json.decode(_read_map(header)[METADATA], type=dict[str, str])
    except (KeyError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}


def build_header(tensors: Iterable[Tensor], ties: Mapping[str, str]) -> bytes:
    """Encode a header. `ties` maps omitted names to saved ones, as `save_model` does."""
    entries = {t.name: _Entry(t.dtype, t.shape, (t.offset, t.offset + t.size)) for t in tensors}
    header = msgspec.json.encode({METADATA: {**ties, "format": "pt"}, **entries})
    return header + b" " * (-len(header) % 8)  # Readers map the tensors, so align them.
