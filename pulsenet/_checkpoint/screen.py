"""Refuse the vast headers of a new checkpoint before they are loaded.

A layout takes over ten times the bytes of its headers. This pass keeps 16 bytes of each tensor.
It only comes first: whatever it lets through is parsed and checked like any other header.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np

from pulsenet._checkpoint.batches import batches
from pulsenet._checkpoint.source import Header
from pulsenet._errors import BadDataError
from pulsenet._format import limits, safetensors
from pulsenet._format.dtypes import BITS
from pulsenet._format.layout import not_safetensors
from pulsenet._format.messages import Count


class _Range(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    start: Count
    end: Count


class _Entry(msgspec.Struct, gc=False):
    """A tensor or the metadata, which maps any keys to text. Tuples would be slower to decode."""

    dtype: str = ""
    shape: Annotated[list[Count], msgspec.Meta(max_length=limits.DIMENSIONS)] | str = ""
    data_offsets: _Range | str = ""


_decode = msgspec.json.Decoder(dict[str, _Entry | None]).decode


def screen(headers: Sequence[Header]) -> None:
    if sum(header.length for header in headers) <= limits.SMALL_LAYOUT_BYTES:
        return
    tensors = 0
    for header in headers:
        for count in _counts(header):
            if (tensors := tensors + count) > limits.NEW_TENSORS:
                raise BadDataError(
                    f"The checkpoint is over the limit of {limits.NEW_TENSORS:,} tensors. "
                    "Split it across channels."
                )


def _counts(header: Header) -> Iterator[int]:
    """Check one header, and give the number of tensors in each batch."""
    offsets = array("q")
    try:
        for batch in batches(header.read, header.length, _decode, end=b"}"):
            batch.pop(safetensors.METADATA, None)
            offsets.fromlist(_offsets(batch))
            yield len(batch)
        _check_cover(offsets, header.data_size)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = str(error).partition(" (byte")[0]  # That place is only within a batch.
        raise not_safetensors(header.file, f"its header is malformed ({fault})") from error
    except BadDataError as error:
        raise not_safetensors(header.file, str(error)) from error


def _offsets(batch: dict[str, _Entry | None]) -> list[int]:
    offsets: list[int] = []
    for name, entry in batch.items():
        if entry is None or type(entry.shape) is not list or type(entry.data_offsets) is not _Range:
            raise msgspec.DecodeError(f"{name[:200]!r} has no shape or no offsets")
        start, end, bits = entry.data_offsets.start, entry.data_offsets.end, BITS.get(entry.dtype)
        if not bits or math.prod(entry.shape) * bits != (end - start) * 8:
            raise safetensors.misfit(name, entry.dtype)
        offsets.append(start)
        offsets.append(end)
    return offsets


def _check_cover(offsets: "array[int]", data_size: int) -> None:
    starts, ends = np.frombuffer(offsets, np.int64).reshape(-1, 2).T
    order = np.lexsort((ends, starts))
    starts, ends = starts[order], np.append(0, ends[order])
    if (strays := starts[starts != ends[:-1]]).size:
        raise BadDataError(f"the tensor at offset {strays[0]:,} overlaps another or follows a gap")
    safetensors.check_size(int(ends[-1]), data_size)
