"""A checkpoint as it would be in another dtype. Each piece is cast when it is read."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import Source
from pulsenet._format import limits, safetensors
from pulsenet._format.dtypes import BITS
from pulsenet._format.layout import File, Layout, Segment, aligned, layout_of
from pulsenet._format.safetensors import Tensor
from pulsenet._os.pool import OnProgress, scratch
from pulsenet._views.cast import floats, rules

_PIECE = 1 << 16  # Weights at a time, so that every pass over them stays in cache.
_SLOT = 2  # Callers keep the lower slots of scratch memory in use while they read.


class _Shard(NamedTuple):
    file: File
    origins: dict[str, tuple[str, int]]  # Each tensor's dtype and offset in the user's file.


@contextmanager
def open_checkpoint(path: Path, dtype: str | None, on_progress: OnProgress) -> Iterator[Source]:
    with open_converted(select(path).files, on_progress) as descriptors:
        yield source_of(descriptors, dtype)


def source_of(descriptors: Mapping[str, int], dtype: str | None) -> Source:
    return _Cast(descriptors, dtype) if dtype else Source(descriptors)


class _Cast(Source):
    def __init__(self, descriptors: Mapping[str, int], dtype: str) -> None:
        super().__init__(descriptors)
        self._shards = _cast_shards(self.layout, dtype)
        cast = {file.name: file for file in self.layout.files}
        cast |= {name: shard.file for name, shard in self._shards.items()}
        self._texts: dict[str, bytes] = {}
        for file in self.layout.files:
            if (text := self._corrected(file, cast, dtype)) is not None:
                self._texts[file.name], cast[file.name] = text, File(file.name, len(text), b"")
        self.layout = layout_of(cast.values())

    def read(self, segment: Segment, buffer: memoryview) -> None:
        if segment.file in self._texts:
            buffer[:] = self._texts[segment.file][segment.offset : segment.offset + segment.size]
        elif segment.tensor and segment.file in self._shards:
            self._read_tensor(segment, segment.tensor, buffer)
        else:
            super().read(segment, buffer)

    def _read_tensor(self, segment: Segment, tensor: Tensor, buffer: memoryview) -> None:
        dtype, offset = self._shards[segment.file].origins[tensor.name]
        offset += segment.part * limits.SEGMENT_BYTES * BITS[dtype] // BITS[tensor.dtype]
        if dtype == tensor.dtype:
            self._read_into(segment.file, offset, buffer)
            return
        stride = _PIECE * BITS[tensor.dtype] // 8
        for start in range(0, len(buffer), stride):
            new = buffer[start : start + stride]
            old = scratch(len(new) * BITS[dtype] // BITS[tensor.dtype], _SLOT)
            self._read_into(segment.file, offset, old)
            floats.convert(old, dtype, new, tensor.dtype)
            offset += len(old)

    def _corrected(self, file: File, cast: Mapping[str, File], dtype: str) -> bytes | None:
        if file.size > limits.HEADER_BYTES:
            return None
        if rules.is_config(file.name):
            return rules.corrected_config(self._bytes_at(file.name, 0, file.size), dtype)
        if self._shards and file.name.endswith(f"{safetensors.SUFFIX}.index.json"):
            folder = posixpath.join(posixpath.dirname(file.name), "")
            sizes = {
                name.removeprefix(folder): shard.size - len(shard.prefix)
                for name, shard in cast.items()
                if name.startswith(folder)
            }
            return rules.corrected_index(self._bytes_at(file.name, 0, file.size), sizes)
        return None


@lru_cache(maxsize=1)  # A run's checkpoints nearly all share one layout.
def _cast_shards(layout: Layout, dtype: str) -> dict[str, _Shard]:
    """The shards in which something is cast, as they are afterwards."""
    known, shards = {tensor.name: tensor.dtype for tensor in layout.tensors}, {}
    for file, tensors in zip(layout.files, layout.tensors_by_file, strict=True):
        known |= {tensor.name: tensor.dtype for tensor in tensors}  # Two files may share a name.
        saved = {tensor.name: rules.saved_dtype(tensor.name, known, dtype) for tensor in tensors}
        if any(saved[tensor.name] != tensor.dtype for tensor in tensors):
            shards[file.name] = _cast_shard(file, tensors, saved)
    return shards


def _cast_shard(file: File, tensors: list[Tensor], saved: Mapping[str, str]) -> _Shard:
    placed = aligned((t.name, saved[t.name], t.shape) for t in tensors)
    header = safetensors.build_header(placed, safetensors.metadata(file.header))
    start, size = len(file.prefix), sum(tensor.size for tensor in placed)
    return _Shard(
        File(file.name, safetensors.HEADER_LENGTH.size + len(header) + size, header),
        {tensor.name: (tensor.dtype, start + tensor.offset) for tensor in tensors},
    )
