"""A checkpoint without its weights: file names, sizes and exact headers, cut into segments.

The cuts follow from the headers by one rule, so they are never stored and cannot disagree.
"""

import io
import math
import re
import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary, ref

from pulsenet._errors import BadDataError
from pulsenet._format import dtypes, limits, safetensors
from pulsenet._format.safetensors import HEADER_LENGTH, Tensor

_FILE = struct.Struct("<HQI")  # Lengths of the name, the whole file and its header.
LAYOUT_BYTES = limits.FILES * (_FILE.size + limits.FILE_NAME_BYTES) + limits.HEADER_BYTES
# Spelled out, since what Python calls printable changes with its Unicode tables.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_F = TypeVar("_F", bound=Callable[..., Any])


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


_in_use = WeakValueDictionary[bytes, Layout]()
_recent = deque[Layout](maxlen=2)


def decode_layout(encoded: bytes) -> Layout:
    """The layout. A run's versions nearly all share one, and so they share one object.

    A small one is kept for the next step. A large one goes with the last thing that uses it.
    """
    layout = _in_use.get(encoded) or _in_use.setdefault(encoded, _parse(encoded))
    if len(encoded) <= limits.SMALL_LAYOUT_BYTES and layout not in _recent.copy():
        _recent.append(layout)
    return layout


def cached_by_layout(function: _F) -> _F:
    """Remember a function's last results, until a layout among their arguments is let go."""

    @lru_cache(maxsize=2)  # A watched checkpoint is compared with the last and with the base.
    def cached(*keys: object) -> object:
        return function(*(key() if isinstance(key, ref) else key for key in keys))

    def forget(_: object) -> None:
        cached.cache_clear()

    @wraps(function)
    def call(*arguments: object) -> object:
        return cached(*(ref(a, forget) if isinstance(a, Layout) else a for a in arguments))

    return cast(_F, call)


def _parse(encoded: bytes) -> Layout:
    files = list(files_in(io.BytesIO(encoded).read))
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


def files_in(read: Callable[[int], bytes]) -> Iterator[File]:
    """The files of an encoded layout, which is read no further than its first fault."""
    headers, entry = 0, read(_FILE.size)
    try:
        for _ in range(limits.FILES):
            name_length, size, header_length = _FILE.unpack(entry)
            if (headers := headers + header_length) > limits.HEADER_BYTES:
                raise BadDataError(
                    f"A version's headers are over the limit of {limits.HEADER_BYTES:,} bytes."
                )
            name, header = read(name_length), read(header_length)
            if len(name) + len(header) < name_length + header_length:
                raise EOFError
            yield File(_safe(name.decode()), size, header)
            if not (entry := read(_FILE.size)):
                return
    except (struct.error, EOFError, UnicodeDecodeError) as error:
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
