"""A checkpoint as it is published: cast to a dtype, and completed from the base.

Nothing is written out. Each piece is made when it is read.
"""

import posixpath
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint.pickles import INDEX, open_converted
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.steady import SteadySource
from pulsenet._errors import PulsenetError
from pulsenet._format import limits, safetensors
from pulsenet._format.dtypes import BITS
from pulsenet._format.layout import File, Layout, Segment, aligned, cached_by_layout, layout_of
from pulsenet._format.manifest import Manifest
from pulsenet._format.safetensors import SUFFIX, Tensor
from pulsenet._os.pool import OnProgress, scratch
from pulsenet._views.base import Base
from pulsenet._views.cast import floats, fp32, rules
from pulsenet._views.deltas import Deltas, Offered

_PIECE = 1 << 16  # Weights at a time, so that every pass over them stays in cache.
_SLOT = 2  # Callers keep the lower slots of scratch memory in use while they read.

_Stored = tuple[File, Tensor]


class _Shard(NamedTuple):
    file: File
    origins: dict[str, _Stored]  # By the tensors' names.


@contextmanager
def open_checkpoint(
    path: Path, dtype: str | None, on_progress: OnProgress, include: Sequence[str] = ()
) -> Iterator["SourceView"]:
    with open_converted(select(path, include).files, on_progress) as descriptors:
        yield SourceView(descriptors, dtype)


class SourceView(SteadySource):
    """The checkpoint in `dtype`, but for the tensors that it, its base or `kept` has in FP32."""

    def __init__(
        self,
        descriptors: Mapping[str, int],
        dtype: str | None,
        base: Base | None = None,
        kept: frozenset[str] = frozenset(),
        offered: Offered | None = None,
    ) -> None:
        super().__init__({**(base.files_for(descriptors) if base else {}), **descriptors})
        self._base, self.saved = base, self.layout
        carried = base.tensors_for(self) if base else ()
        self.carried = {tensor.name for _, tensor in carried}
        self._shards = _shards(self.saved, dtype, kept | base.fp32 if base else kept, carried)
        made = {file.name: file for file in self.saved.files}
        made |= {name: shard.file for name, shard in self._shards.items()}
        self._texts: dict[str, bytes] = {}
        for file in self.saved.files:
            if text := self._corrected(file.name, made, dtype):
                self._texts[file.name], made[file.name] = text, File(file.name, len(text), b"")
        self.layout = layout_of(made.values()) if self._texts or self._shards else self.saved
        pulled = min(self._pulled, default="")
        self.deltas = Deltas(offered, pulled, self.saved, self.layout) if offered else None

    def read(self, segment: Segment, buffer: memoryview) -> None:
        if self.deltas and self.deltas.make(segment, buffer):
            return
        if segment.file in self._texts:
            buffer[:] = self._texts[segment.file][segment.offset : segment.offset + segment.size]
        elif segment.tensor and segment.file in self._shards:
            self._read_tensor(segment, segment.tensor, buffer)
        else:
            super().read(segment, buffer)

    def check_not_undone(self, last: Manifest, names: Container[str]) -> None:
        """Raise if the base's tensors of these names would replace trained ones."""
        old = {(s.tensor.name, s.dtype, s.part): s for s in last.layout.segments if s.tensor}
        for new in self.layout.segments:
            if new.tensor and (name := new.tensor.name) in names:
                before = old.get((name, new.dtype, new.part))
                if before and last.hash_of(before) != self.read_hashed(new, scratch(new.size)):
                    raise PulsenetError(
                        f"The checkpoint lacks {name}, which has been trained, so the base's "
                        "would undo that. Publish all tensors, or run `pulsenet rollback 1` first."
                    )

    def check_unchanged(self) -> None:
        super().check_unchanged()
        if self._base and self.carried:
            self._base.check_unchanged()

    def _read_tensor(self, segment: Segment, tensor: Tensor, buffer: memoryview) -> None:
        file, stored = self._shards[segment.file].origins[tensor.name]
        is_carried = tensor.name in self.carried
        read = self._base.source.read if self._base and is_carried else super().read
        old_bits, new_bits = BITS[stored.dtype], BITS[tensor.dtype]
        offset = safetensors.HEADER_LENGTH.size + len(file.header) + stored.offset
        offset += segment.part * limits.SEGMENT_BYTES * old_bits // new_bits
        if stored.dtype == tensor.dtype:
            read(segment._replace(file=file.name, offset=offset), buffer)
            return
        stride = _PIECE * new_bits // 8
        for start in range(0, len(buffer), stride):
            new = buffer[start : start + stride]
            old = scratch(len(new) * old_bits // new_bits, _SLOT)
            read(segment._replace(file=file.name, offset=offset), old)
            floats.convert(old, stored.dtype, new, tensor.dtype)
            offset += len(old)

    def _corrected(self, name: str, made: Mapping[str, File], dtype: str | None) -> bytes | None:
        if dtype and rules.is_config(name):
            return rules.corrected_config(self.text(name), dtype)
        if not (self._shards and name.endswith(SUFFIX + INDEX)):
            return None
        folder = posixpath.join(posixpath.dirname(name), "")
        sizes = {
            each.removeprefix(folder): shard.size - len(shard.prefix)
            for each, shard in made.items()
            if each.startswith(folder)
        }
        added = dict.fromkeys(sorted(self.carried), _last_shard(self.saved)) if not folder else {}
        return rules.corrected_index(self.text(name), sizes, added)


@cached_by_layout
def _shards(
    layout: Layout, dtype: str | None, kept: frozenset[str], carried: tuple[_Stored, ...]
) -> dict[str, _Shard]:
    """The shards in which something is cast or added, as they are afterwards."""
    if not (dtype or carried):
        return {}
    known, shards = {tensor.name: tensor.dtype for tensor in layout.tensors}, {}
    kept |= fp32.in_checkpoint(layout)
    last = _last_shard(layout)
    for file, tensors in zip(layout.files, layout.tensors_by_file, strict=True):
        stored = [*((file, tensor) for tensor in tensors), *(carried if file.name == last else ())]
        known |= {tensor.name: tensor.dtype for _, tensor in stored}  # Two files may share a name.
        wanted = [
            (t.name, rules.saved_dtype(t.name, known, dtype, kept), t.shape) for _, t in stored
        ]
        if wanted != [(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]:
            header = safetensors.build_header(
                placed := aligned(wanted), safetensors.metadata(file.header)
            )
            size = safetensors.HEADER_LENGTH.size + len(header) + sum(t.size for t in placed)
            origins = {each[1].name: each for each in stored}
            shards[file.name] = _Shard(File(file.name, size, header), origins)
    return shards


def _last_shard(layout: Layout) -> str:
    """The file that takes the carried tensors. A loader would pass over one of their own."""
    outermost = [file.name for file in layout.files if file.header and "/" not in file.name]
    return max(outermost, key=lambda name: (name.startswith("model"), name), default="")
