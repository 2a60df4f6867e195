"""Whether a checkpoint has every shard that its index and its files' names call for."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import msgspec

from pulsenet._checkpoint.batches import batches
from pulsenet._checkpoint.pickles import INDEX
from pulsenet._checkpoint.roles import is_metadata_file, series_of
from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._wording import listed


class _Index(msgspec.Struct):
    weight_map: msgspec.Raw


_decode_map = msgspec.json.Decoder(dict[str, str]).decode


def check_count(path: Path, files: int) -> None:
    if files > limits.FILES:
        raise PulsenetError(
            f"{path} is over the limit of {limits.FILES:,} files. "
            "Give the folder of one checkpoint, or save it in larger shards."
        )


def check_shards(folder: Path, files: dict[str, Path]) -> None:
    for expected in _shard_sets(folder, files):
        if missing := expected - files.keys():
            raise PulsenetError(
                f"{folder} lacks the shard {listed({name[:300] for name in missing}, most=1)}. "
                "Wait until the checkpoint is written in full, or save it again."
            )


def stale_indexes(files: dict[str, Path]) -> list[str]:
    """The indexes that were left behind when their shards were merged. vLLM would obey them."""
    merged = (name for name in filter(_is_index, files) if name.removesuffix(INDEX) in files)
    return [name for name in merged if _shards_in(name, files[name]).isdisjoint(files)]


def _is_index(name: str) -> bool:
    return name.endswith(INDEX) and not is_metadata_file(name)


def _shard_sets(folder: Path, files: dict[str, Path]) -> Iterator[set[str]]:
    indexed: set[str] = set()
    for name in filter(_is_index, files):
        indexed |= (shards := _shards_in(name, files[name]))
        yield shards
    # Shards' own names give their count, but some models number theirs loosely: an index wins.
    for stem, count, suffix in sorted(_series(files) - _series(indexed)):
        check_count(folder, int(count))
        first = 0 if f"{stem}-00000-of-{count}{suffix}" in files else 1
        numbers = range(first, first + int(count))
        yield {f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers}


def _series(names: Iterable[str]) -> set[tuple[str, str, str]]:
    return set(filter(None, map(series_of, names)))


def _shards_in(name: str, index: Path) -> set[str]:
    if index.stat().st_size > limits.NEW_INDEX_BYTES:
        raise _vast(index, f"{limits.NEW_INDEX_BYTES:,} bytes")
    shards, tensors = set[str](), 0
    try:
        text = memoryview(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map)
        for batch in batches(lambda at, n: bytes(text[at : at + n]), len(text), _decode_map, b'"'):
            shards.update(batch.values())
            check_count(index, len(shards))
            if (tensors := tensors + len(batch)) > limits.NEW_TENSORS:
                raise _vast(index, f"{limits.NEW_TENSORS:,} tensors")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PulsenetError(
            f"{index} is not JSON with a weight_map. Save the checkpoint again."
        ) from error
    return {str(PurePosixPath(name).parent / shard) for shard in shards}


def _vast(index: Path, limit: str) -> PulsenetError:
    return PulsenetError(f"{index} is over the limit of {limit}. Split the model across channels.")
