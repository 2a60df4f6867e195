"""Choose the files of a checkpoint that inference needs.

The choice is an allow-list, so that no pickle, optimizer state or log is ever sent by accident.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.safetensors import SUFFIX
from pulsenet._wording import listed

_WANTED = re.compile(
    r".*\.(safetensors|json|jinja2?|txt|model(\.v\d+\w*)?|tiktoken|spm|bpe|vocab|codes|py|md)"
    r"|(licen[cs]e|notice)"
)
# A model's own code may have any name, and only text can be a log.
_TRAINING_FILE = re.compile(
    r"zero_to_fp32\.py|(?!.*\.py$)("
    r"(optim|(.*[._-])?(optimizer|optim_states?)|scheduler(?!_config)|scaler|rng_state"
    r"|random_states|trainer_state|training_args|\w+_results|stdout|stderr|nohup)([._-].*)?"
    r"|(.*[._-])?logs?([._-].*)?\.(txt|json|md))"
)
_SECRET = re.compile(
    r".*(secret|credential|password|ticket|service.account|api.?key|token\.).*(txt|json|md)"
)
# Other checkpoints, logs, and the same weights in other formats.
_TRAINING_FOLDER = re.compile(
    r"(.*[-_])?((checkpoint|ckpt)s?\d*|(step|epoch|iter)[-_]?\d+)([-_].*)?|optim(izer)?([-_].*)?"
    r"|snapshots|runs|logs?|wandb|tensorboard|mlruns|completions|original|onnx|openvino|coreml"
    r"|__pycache__|lost\+found"
)
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})\.safetensors")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".distcp")


class Selection(NamedTuple):
    files: dict[str, Path]  # By their names in the version.
    left_out: list[str]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def select(path: Path, *, whole: bool = True) -> Selection:
    """Take one safetensors file, or a checkpoint's folder. If `whole`, it must have every shard."""
    if not path.exists():
        raise PulsenetError(f"{path} does not exist. Give a checkpoint folder or a {SUFFIX} file.")
    if not path.is_dir():
        if path.suffix != SUFFIX or not path.is_file():
            raise PulsenetError(f"{path} is not a {SUFFIX} file. Give one, or a folder of them.")
        return Selection({path.name: path}, [])

    selection = Selection({}, [])
    for entry, wanted in _walk(path, whole):
        name = entry.relative_to(path).as_posix()
        if wanted:
            selection.files[name] = entry
        else:
            selection.left_out.append(name + "/" * entry.is_dir())
        _check_count(path, len(selection.files))
    if not any(name.endswith(SUFFIX) for name in selection.files):
        raise PulsenetError(f"{path} has no {SUFFIX} file. {_way_in(path, selection.left_out)}")
    if whole:
        _check_shards(path, selection.files)
    return selection


def main_snapshot(path: Path) -> Path:
    """A model's folder in the Hub cache means its `main`. Any other path means itself."""
    if (main := path / "refs" / "main").is_file():
        return path / "snapshots" / Path(main.read_text(errors="replace").strip()).name
    return path


def is_companion(name: str) -> bool:
    """Whether a file, such as a config or a tokenizer, holds for any weights of its model."""
    return not name.endswith((SUFFIX, f"{SUFFIX}.index.json"))


def _walk(folder: Path, whole: bool) -> Iterator[tuple[Path, bool]]:
    for entry in sorted(folder.iterdir()):
        name = entry.name.lower()
        if name.startswith("."):
            yield entry, False
        elif entry.is_dir():
            if entry.is_symlink() or _TRAINING_FOLDER.fullmatch(name):
                yield entry, False
            else:
                yield from _walk(entry, whole)
        elif (
            not _WANTED.fullmatch(name) or _TRAINING_FILE.fullmatch(name) or _SECRET.fullmatch(name)
        ):
            yield entry, False
        elif entry.exists() or not whole:
            yield entry, entry.is_file()
        else:
            raise PulsenetError(f"{entry} links to a file that is gone. Restore or download it.")


def _way_in(folder: Path, left_out: list[str]) -> str:
    for name in left_out:
        if name.endswith(_OTHER_WEIGHTS) and not _TRAINING_FILE.fullmatch(Path(name).name):
            return f"{name} is in another format: save the model as safetensors."
    found = (path for depth in (1, 2, 3) for path in folder.glob("*/" * depth + f"*{SUFFIX}"))
    if inner := sorted({str(path.parent.relative_to(folder)) for path in found}):
        latest = max(inner, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        return f"Give one checkpoint inside it, such as {latest}/."
    return "Give the folder that the trainer saved the model in."


def _check_count(path: Path, files: int) -> None:
    if files > limits.FILES:
        raise PulsenetError(
            f"{path} is over the limit of {limits.FILES:,} files. "
            "Give the folder of one checkpoint, or save it in larger shards."
        )


def _check_shards(folder: Path, files: dict[str, Path]) -> None:
    for expected in _shard_sets(folder, files):
        if missing := expected - files.keys():
            raise PulsenetError(
                f"{folder} lacks the shard {listed({name[:300] for name in missing}, most=1)}. "
                "Wait until the checkpoint is written in full, or save it again."
            )


def _shard_sets(folder: Path, files: dict[str, Path]) -> Iterator[set[str]]:
    indexed: set[str] = set()
    for name, path in files.items():
        if name.endswith(f"{SUFFIX}.index.json"):
            shards = {str(PurePosixPath(name).parent / shard) for shard in _indexed(path)}
            # An index is often left behind when shards are merged, and loaders then ignore it.
            if name.removesuffix(".index.json") not in files or shards & files.keys():
                indexed |= shards
                yield shards
    # Shards' own names give their count, but some models number theirs loosely: an index wins.
    for stem, count in sorted(_series(files) - _series(indexed)):
        _check_count(folder, int(count))
        first = 0 if f"{stem}-00000-of-{count}{SUFFIX}" in files else 1
        numbers = range(first, first + int(count))
        yield {f"{stem}-{number:05}-of-{count}{SUFFIX}" for number in numbers}


def _series(names: Iterable[str]) -> set[tuple[str, str]]:
    return {(shard["stem"], shard["count"]) for shard in map(_SHARD.fullmatch, names) if shard}


def _indexed(index: Path) -> set[str]:
    if index.stat().st_size > limits.HEADER_BYTES:
        raise PulsenetError(f"{index} is over the limit of {limits.HEADER_BYTES:,} bytes.")
    try:
        shards = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PulsenetError(
            f"{index} is not JSON with a weight_map. Save the checkpoint again."
        ) from error
    _check_count(index, len(shards))
    return shards
