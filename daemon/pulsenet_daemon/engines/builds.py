"""Read an engine's build from a version, or from any folder that it was started from."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.roles import ADAPTER_CONFIG, CONFIG, is_main_shard, settings_in
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Layout
from pulsenet._format.safetensors import Tensor
from pulsenet._os import files
from pulsenet._os.pool import scratch
from pulsenet_daemon.engines.compatibility import Build, build_of, head_of
from pulsenet_daemon.engines.tokenization import Tokenization, is_relevant, tokenization_of

_last_read: dict[tuple[tuple[str, bytes], ...], Tokenization] = {}


def build_in(folder: Folder) -> Build:
    if ADAPTER_CONFIG in folder.files:
        raise PulsenetError(
            "The version is a LoRA adapter, which --engine cannot load. "
            "Publish it merged, or load it with --exec."
        )
    config, manifest = settings_in(folder.text(CONFIG)), folder.manifest
    shards = set(filter(is_main_shard, folder.files))
    head = head_of(
        config,
        _main_tensors(manifest.layout),
        lambda one, other: manifest.are_alike({one.name, other.name}, shards),
    )
    build = build_of(config, manifest.layout.tensors)
    return replace(build, head=head, tokenization=_tokenization_in(folder))


def build_at(folder: Path) -> Build:
    """What can be read of a folder. Its tensors' names say little, since loaders rename them."""
    texts, head = {}, None
    for path in *folder.glob("*"), *folder.glob("additional_chat_templates/*"):
        with suppress(OSError):
            if is_relevant(name := path.relative_to(folder).as_posix()):
                texts[name] = files.read_file(path, limits.HEADER_BYTES)
    config = settings_in(texts.get(CONFIG, b""))
    shards = {path.name: path for path in folder.glob("*") if is_main_shard(path.name)}
    with suppress(OSError, PulsenetError), open_all(shards) as descriptors:
        source = Source(descriptors)
        head = head_of(
            config,
            source.layout.tensors,
            lambda one, other: _hashes(source, one) == _hashes(source, other),
        )
    return Build(build_of(config, ()).settings, None, head, tokenization_of(texts))


def _main_tensors(layout: Layout) -> list[Tensor]:
    shards = zip(layout.files, layout.tensors_by_file, strict=True)
    return [each for file, tensors in shards if is_main_shard(file.name) for each in tensors]


def _hashes(source: Source, tensor: Tensor) -> list[bytes]:
    hashes = []
    for segment in source.layout.segments:
        if segment.tensor == tensor:
            source.read(segment, buffer := scratch(segment.size))
            hashes.append(digest(buffer))
    return hashes


def _tokenization_in(folder: Folder) -> Tokenization:
    """Cached, since a vocabulary takes longer to parse than a small step takes in all."""
    names = set(filter(is_relevant, folder.files))
    key = folder.manifest.hashes_in(names)
    if not (found := _last_read.get(key)):
        found = tokenization_of({name: folder.text(name) for name in names})
        _last_read.clear()
        _last_read[key] = found
    return found
