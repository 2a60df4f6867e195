"""A checkpoint without its weights: file names, sizes and exact headers, cut into segments.

The cuts follow from the headers by one rule, so they are never stored and cannot disagree.
"""

import math
import re
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from pulsenet._errors import BadDataError
from pulsenet._format import dtypes, limits, safetensors
from pulsenet._format.safetensors import HEADER_LENGTH, Tensor

_FILE = struct.Struct("<HQI")  # Lengths of the name, the whole file and its header.
LAYOUT_BYTES = limits.FILES * (_FILE.size + limits.FILE_NAME_BYTES) + limits.HEADER_BYTES
# Spelled out, since what Python calls printable changes with its Unicode tables.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class File(NamedTuple):
    name: str
    size: int
    header: bytes  # Empty unless it is a safetensors file.

    @property
    def prefix(self) -> bytes:
        """The bytes ahead of the file's first segment."""
        return HEADER_LENGTH.pack(len(self.header)) + self.header if self.header else b""


class Segment(NamedTuple):
    number: int
    file: str
    offset: int  # In the file.
    size: int
    tensor: Tensor | None
    part: int  # Which of its tensor's or file's segments it is.

    @property
    def dtype(self) -> str | None:
        return self.tensor.dtype if self.tensor else None

    @property
    def weights(self) -> int:
        return self.size * 8 // dtypes.BITS[self.tensor.dtype] if self.tensor else 0


@dataclass(frozen=True, eq=False)
class Layout:
    encoded: bytes
    files: list[File]
    tensors: list[Tensor]
    segment_count: int
    tensors_by_file: list[list[Tensor]]

    @cached_property
    def segments(self) -> list[Segment]:
        """All segments, built lazily. A few bytes can declare millions: check `segment_count`."""
        segments: list[Segment] = []
        for file, tensors in zip(self.files, self.tensors_by_file, strict=True):
            for offset, size, tensor in _extents(file, tensors):
                for part, start in enumerate(range(0, size, limits.SEGMENT_BYTES)):
                    length = min(limits.SEGMENT_BYTES, size - start)
                    segments.append(
                        Segment(len(segments), file.name, offset + start, length, tensor, part)
                    )
        return segments

    @property
    def dense_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def weights(self) -> int:
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def is_mostly_fp32(self) -> bool:
        return 2 * sum(t.weights for t in self.tensors if t.dtype == "F32") > self.weights


def aligned(described: Iterable[tuple[str, str, tuple[int, ...]]]) -> list[Tensor]:
    """Place tensors by name, dtype and shape. The widest go first, so that readers can map all."""
    tensors, offset = [], 0
    for name, dtype, shape in sorted(described, key=lambda each: (-dtypes.BITS[each[1]], each[0])):
        size = math.prod(shape) * dtypes.BITS[dtype] // 8
        tensors.append(Tensor(name, dtype, shape, offset, size))
        offset += size
    return tensors


def layout_of(files: Iterable[File]) -> Layout:
    parts: list[bytes] = []
    for file in sorted(files):
        name = _safe(file.name).encode()
        parts += _FILE.pack(len(name), file.size, len(file.header)), name, file.header
    return decode_layout(b"".join(parts))


@lru_cache(maxsize=2)  # A run's versions nearly all share one layout, and so one object.
def decode_layout(encoded: bytes) -> Layout:
    files = list(_files(encoded))
    _check_names([file.name for file in files])
    tensors: list[Tensor] = []
    by_file, segments = [], 0
    for file in files:
        by_file.append(own := _tensors(file))
        tensors += own
        segments += sum(-(-size // limits.SEGMENT_BYTES) for _, size, _ in _extents(file, own))
        if len(tensors) > limits.TENSORS or segments > limits.SEGMENTS:
            raise BadDataError(
                f"The checkpoint is over the limit of {limits.TENSORS:,} tensors or "
                f"{limits.SEGMENTS:,} segments of 4 MiB. Split it across channels."
            )
    return Layout(encoded, files, tensors, segments, by_file)


def _files(encoded: bytes) -> Iterator[File]:
    at = headers = 0
    try:
        for _ in range(limits.FILES):
            name_length, size, header_length = _FILE.unpack_from(encoded, at)
            if (headers := headers + header_length) > limits.HEADER_BYTES:
                raise BadDataError(
                    f"A version's headers are over the limit of {limits.HEADER_BYTES:,} bytes."
                )
            fields = struct.Struct(f"{_FILE.size}x{name_length}s{header_length}s")
            name, header = fields.unpack_from(encoded, at)
            yield File(_safe(name.decode()), size, header)
            at += fields.size
            if at == len(encoded):
                return
    except (struct.error, UnicodeDecodeError) as error:
        raise BadDataError("The list of a version's files is malformed.") from error
    raise BadDataError(f"A version is over the limit of {limits.FILES:,} files.")


def _safe(name: str) -> str:
    """The name, if it stays inside the version's folder. A signature does not ensure that."""
    escapes = {"", ".", ".."} & set(name.split("/"))
    if escapes or _CONTROL.search(name) or len(name.encode()) > limits.FILE_NAME_BYTES:
        raise _bad_name(name)
    return name


def _bad_name(name: str) -> BadDataError:
    return BadDataError(f"A version may not hold a file named {name[:200]!r}. Rename it.")


def _check_names(names: list[str]) -> None:
    if names != sorted(set(names)):
        raise BadDataError("A version's files are repeated or out of order.")
    for name in names:
        # The names in a folder sort between these two, as "0" follows "/".
        if bisect_left(names, f"{name}/") < bisect_left(names, f"{name}0"):
            raise _bad_name(name)


def _tensors(file: File) -> list[Tensor]:
    if not file.header:
        return []
    try:
        return safetensors.parse_header(file.header, file.size - _start(file))
    except BadDataError as error:
        raise not_safetensors(file.name, str(error)) from error


def _extents(file: File, tensors: list[Tensor]) -> Iterable[tuple[int, int, Tensor | None]]:
    if not file.header:
        return [(0, file.size, None)]
    start = _start(file)
    return ((start + tensor.offset, tensor.size, tensor) for tensor in tensors)


def _start(file: File) -> int:
    return HEADER_LENGTH.size + len(file.header)


def not_safetensors(name: str, fault: str) -> BadDataError:
    return BadDataError(
        f"{name} is not a valid safetensors file: {fault}. "
        "Wait until it is written in full, or save it again."
    )
