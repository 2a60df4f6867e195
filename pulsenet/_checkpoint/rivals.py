"""Refuse a folder with two sets of weights, of which a loader may take the older."""

import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from pulsenet._checkpoint.pickles import converted_stem
from pulsenet._checkpoint.roles import is_variant, is_weights, series_of
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format.layout import Layout, cached_by_layout
from pulsenet._format.safetensors import SUFFIX
from pulsenet._os.pool import scratch

_LOADED = "model", "adapter_model", "diffusion_pytorch_model"


@cached_by_layout
def check_layout(layout: Layout) -> None:
    """Raise if a file repeats a tensor of those that loaders take, or their name."""
    first: dict[tuple[str, str], str] = {}
    names = {file.name for file in layout.files}
    for file, tensors in zip(layout.files, layout.tensors_by_file, strict=True):
        folder, stem = posixpath.dirname(file.name), _stem(file.name)
        if not file.header or is_variant(file.name):
            continue
        lone = posixpath.join(folder, f"{stem}{SUFFIX}")
        if series_of(file.name) and lone in names and stem in _LOADED:
            raise _rivalry(file.name, lone)
        for key in (tensor.name for tensor in tensors):
            other = first.setdefault((folder, key), file.name)
            is_apart = other != file.name and (series_of(other) or other) != series_of(file.name)
            if is_apart and (stem in _LOADED or _stem(other) in _LOADED):
                raise _rivalry(other, file.name)


def check_pickles(folder: Path, taken: Mapping[str, Path], pickled: Iterable[str]) -> None:
    """Raise if a pickle that is left out is newer than its safetensors, and has other weights.

    Models on the Hub often have both, and a download gives them any order. The checksums in
    torch's zip files tell those apart. Torch has written no other kind since 2020.
    """
    by_stem: dict[str, list[Path]] = {}
    for name in filter(is_weights, pickled):
        by_stem.setdefault(converted_stem(name), []).append(folder / name)
    for stem, paths in by_stem.items():
        safe = {n: path for n, path in taken.items() if n.startswith(stem) and n.endswith(SUFFIX)}
        if safe and _saved(paths) > _saved(safe.values()):
            stored = set(_zipped(paths))
            if stored and not stored.issuperset(_checksums(safe)):
                raise _rivalry(next(iter(safe)), paths[0].relative_to(folder).as_posix())


def check_adapter(taken: Mapping[str, Path]) -> None:
    """Raise if an adapter is older than the model beside it. A loader would add it once more."""
    outermost = [name for name in taken if is_weights(name) and "/" not in name]
    adapter = {name: taken[name] for name in outermost if _stem(name) == "adapter_model"}
    model = {name: taken[name] for name in outermost if _stem(name) == "model"}
    if adapter and model and _saved(adapter.values()) < _saved(model.values()):
        raise _rivalry(min(adapter), min(model))


def _stem(name: str) -> str:
    series = series_of(name)
    return posixpath.basename(series[0] if series else name.removesuffix(SUFFIX))


def _saved(paths: Iterable[Path]) -> int:
    return max(path.stat().st_mtime_ns for path in paths)


def _zipped(paths: Iterable[Path]) -> Iterator[int]:
    for path in paths:
        try:
            with ZipFile(path) as archive:
                yield from (entry.CRC for entry in archive.infolist())
        except BadZipFile:
            continue


def _checksums(paths: Mapping[str, Path]) -> Iterable[int]:
    with open_all(paths) as descriptors:
        source, sums = Source(descriptors), dict[object, int]()
        for segment in source.layout.segments:
            source.read(segment, buffer := scratch(segment.size))
            key = segment.file, segment.tensor
            sums[key] = zlib.crc32(buffer, sums.get(key, 0))
    return sums.values()


def _rivalry(one: str, other: str) -> PulsenetError:
    return PulsenetError(
        f"{one} and {other} are two saves of the same weights, and a loader may take the older. "
        "Remove the save that is out of date."
    )
