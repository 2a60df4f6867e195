"""Choose the files of a checkpoint that inference needs.

The choice is an allow-list, so that no optimizer state or log is ever sent by accident. Pickled
weights are chosen only for want of safetensors, and `pickles` converts them.
"""

import re
from collections.abc import Iterable, Iterator
from glob import escape
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from pulsenet._checkpoint import pickles
from pulsenet._checkpoint.foreign import way_in
from pulsenet._checkpoint.pickles import INDEX, is_pickled
from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.safetensors import SUFFIX
from pulsenet._os.files import read_text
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
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5,6})(?P<suffix>\.safetensors|\.bin)")


class Selection(NamedTuple):
    files: dict[str, Path]  # By their names in the version.
    left_out: list[str]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def select(path: Path, *, whole: bool = True) -> Selection:
    """The files to take of a checkpoint's folder, or one file of weights.

    If `whole`, it must have every shard. If not, it is taken for its bytes, so pickles are useless.
    """
    if not path.exists():
        raise PulsenetError(f"{path} does not exist. Give a checkpoint folder or a {SUFFIX} file.")
    if path.is_dir():
        selection = choose(path, whole=whole, pickled=whole)
        if not any(map(is_weights, selection.files)):
            advice = way_to_weights(path, selection.left_out)
            advice = advice or "Give the folder that the trainer saved the model in."
            raise PulsenetError(f"{path} has no {SUFFIX} file. {advice}")
    elif path.is_file() and is_weights(path.name) and (whole or not is_pickled(path.name)):
        selection = Selection({path.name: path}, [])
    else:
        advice = way_in([path.name]) or "Give one, or a folder of them."
        raise PulsenetError(f"{path} is not a {SUFFIX} file. {advice}")
    if whole and path.is_dir():
        _check_shards(path, selection.files)
    if pickled := next(filter(is_pickled, selection.files), None):
        pickles.check_torch(selection.files[pickled])
    return selection


def choose(folder: Path, *, whole: bool, pickled: bool) -> Selection:
    """What a folder holds at the moment, whether or not that makes a checkpoint."""
    found, left_out = {}, []
    for entry, wanted in _walk(folder, whole):
        name = entry.relative_to(folder).as_posix()
        if wanted:
            found[name] = entry
        else:
            left_out.append(name + "/" * entry.is_dir())
        _check_count(folder, len(found))
    for name in [*filter(is_pickled, found)]:
        stem = pickles.converted_stem(name)
        is_needless = any(each.startswith(stem) and each.endswith(SUFFIX) for each in found)
        if is_needless or not pickled:
            left_out.append(found.pop(name).relative_to(folder).as_posix())
    return Selection(found, sorted(left_out))


def main_snapshot(path: Path) -> Path:
    """The `main` snapshot of a model's folder in the Hub cache, or else the path itself."""
    if (main := path / "refs" / "main").is_file():
        return path / "snapshots" / Path(read_text(main, 1024).strip()).name
    return path


def is_metadata_file(name: str) -> bool:
    """Whether a file, such as a config or a tokenizer, holds for any weights of its model."""
    return not is_weights(name.removesuffix(INDEX))


def is_weights(name: str) -> bool:
    return name.endswith(SUFFIX) or (is_pickled(name) and not name.endswith(INDEX))


def series_of(name: str) -> tuple[str, str, str] | None:
    """The stem, count and suffix that a shard has in common with the others."""
    shard = _SHARD.fullmatch(name)
    return (shard["stem"], shard["count"], shard["suffix"]) if shard else None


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
        elif not (is_pickled(entry.name) or _is_wanted(name)):
            yield entry, False
        elif entry.exists() or not whole:
            yield entry, entry.is_file()
        else:
            raise PulsenetError(f"{entry} links to a file that is gone. Restore or download it.")


def _is_wanted(name: str) -> bool:
    return bool(_WANTED.fullmatch(name)) and not (
        _TRAINING_FILE.fullmatch(name) or _SECRET.fullmatch(name)
    )


def way_to_weights(folder: Path, left_out: list[str]) -> str | None:
    """Advice for weights that lie deeper, or are in another format. None if there are none."""
    patterns = (
        "*/" * depth + name for depth in (1, 2, 3) for name in (f"*{SUFFIX}", "*_model*.bin")
    )
    found = (path for each in patterns for path in folder.glob(each) if is_weights(path.name))
    if inner := sorted({str(path.parent.relative_to(folder)) for path in found}):
        latest = max(inner, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        return f"Give one checkpoint inside it, such as {latest}/."
    others = [name for name in left_out if not _TRAINING_FILE.fullmatch(Path(name).name)]
    # DeepSpeed and DCP keep their files in a folder that is left out as a whole.
    others += [
        f"{name}{each.name}"
        for name in others
        for each in folder.glob(f"{escape(name)}*")
        if name.endswith("/")
    ]
    return way_in(others)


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
        if name.endswith(INDEX) and not is_metadata_file(name):
            shards = {str(PurePosixPath(name).parent / shard) for shard in _indexed(path)}
            # An index is often left behind when shards are merged, and loaders then ignore it.
            if name.removesuffix(INDEX) not in files or shards & files.keys():
                indexed |= shards
                yield shards
    # Shards' own names give their count, but some models number theirs loosely: an index wins.
    for stem, count, suffix in sorted(_series(files) - _series(indexed)):
        _check_count(folder, int(count))
        first = 0 if f"{stem}-00000-of-{count}{suffix}" in files else 1
        numbers = range(first, first + int(count))
        yield {f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers}


def _series(names: Iterable[str]) -> set[tuple[str, str, str]]:
    return set(filter(None, map(series_of, names)))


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
