"""Choose the files of a checkpoint that a loader reads, so that nothing else is sent by accident.

Pickled weights are chosen only for want of safetensors, and `pickles` converts them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from glob import escape
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint import pickles, rivals, roles, shards
from pulsenet._checkpoint.foreign import way_in
from pulsenet._checkpoint.pickles import is_pickled
from pulsenet._checkpoint.remote_code import remote_code, text_of
from pulsenet._checkpoint.roles import is_weights
from pulsenet._errors import PulsenetError, UsageError
from pulsenet._format.safetensors import SUFFIX
from pulsenet._os.files import read_text

TRAINING_FILE = re.compile(
    r"(optim|(.*[._-])?(optimizer|optim_states?)|scheduler(?!_config)|scaler|rng_state"
    r"|random_states|trainer_state|training_args|\w+_results|stdout|stderr|nohup|rollouts?"
    r"|samples|replay_buffer|dataset|train|eval)([._-].*)?"
)
# Other checkpoints, logs, and the same weights in other formats.
TRAINING_FOLDER = re.compile(
    r"(.*[-_])?((checkpoint|ckpt)s?\d*|(step|epoch|iter)[-_]?\d+)([-_].*)?|optim(izer)?([-_].*)?"
    r"|snapshots|runs|logs?|wandb|tensorboard|mlruns|completions|original|onnx|openvino|coreml"
    r"|__pycache__|lost\+found"
)


_PART = re.compile(r".*(tokenizer|processor|chat_templates)|\d+_\w+")
_MISTRAL = "params.json"  # The config of consolidated weights, and any program's settings.


class Selection(NamedTuple):
    files: dict[str, Path]  # By their names in the version.
    left_out: list[str]


def select(path: Path, include: Sequence[str] = (), *, whole: bool = True) -> Selection:
    """The files to take of a checkpoint's folder, with those that `include` matches, or one file.

    If `whole`, it must have every shard. If not, it is taken for its bytes, so pickles are useless.
    """
    if not path.exists():
        raise PulsenetError(f"{path} does not exist. Give a checkpoint folder or a {SUFFIX} file.")
    if path.is_dir():
        selection = choose(path, include, whole=whole, pickled=whole)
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
        shards.check_shards(path, selection.files)
        rivals.check_pickles(path, selection.files, filter(is_pickled, selection.left_out))
        rivals.check_adapter(selection.files)
    if pickled := next(filter(is_pickled, selection.files), None):
        pickles.check_torch(selection.files[pickled])
    return selection


def choose(folder: Path, include: Sequence[str] = (), *, whole: bool, pickled: bool) -> Selection:
    """What a folder holds at the moment, whether or not that makes a checkpoint."""
    found, left_out = {}, []
    for entry, wanted in _walk(folder, whole):
        name = entry.relative_to(folder).as_posix()
        if wanted:
            found[name] = entry
        else:
            left_out.append(name + "/" * entry.is_dir())
        shards.check_count(folder, len(found))

    def leave_out(name: str) -> None:
        del found[name]
        left_out.append(name)

    for name in [*filter(is_pickled, found), *filter(_is_consolidated, found)]:
        stem = pickles.converted_stem(name) if is_pickled(name) else "model"
        is_needless = any(each.startswith(stem) and each.endswith(SUFFIX) for each in found)
        if is_needless or (is_pickled(name) and not pickled):
            leave_out(name)
    for name in shards.stale_indexes(found):
        leave_out(name)
    matched = [path for glob in check_include(include) for path in folder.glob(glob)]
    for path in *remote_code(folder), *_files_among(matched):
        if not is_pickled(name := path.relative_to(folder).as_posix()):
            found[name] = path
            shards.check_count(folder, len(found))
    if (
        _MISTRAL in found
        and folder / _MISTRAL not in matched
        and not any(map(_is_consolidated, found))
    ):
        leave_out(_MISTRAL)
    rest = (name for name in left_out if name not in found and folder / name not in matched)
    return Selection(dict(sorted(found.items())), sorted({*rest, *filter(is_pickled, left_out)}))


def check_include(include: str | Iterable[str]) -> tuple[str, ...]:
    globs = (include,) if isinstance(include, str) else tuple(include)
    for glob in globs:
        parts = Path(glob).parts if isinstance(glob, str) else ()
        if not parts or any(re.fullmatch(r"/+|\.\.|.+\*\*.*|\*\*.+", part) for part in parts):
            raise UsageError(
                f"{glob!r} is no pattern for files in the checkpoint. "
                "Give one such as 'prompts/*.txt' or '**/*.yaml'."
            )
    return globs


def main_snapshot(path: Path) -> Path:
    """The `main` snapshot of a model's folder in the Hub cache, or else the path itself."""
    if (main := path / "refs" / "main").is_file():
        return path / "snapshots" / Path(read_text(main, 1024).strip()).name
    return path


def _is_consolidated(name: str) -> bool:
    """Whether it is Mistral's form of the weights, which vLLM prefers and no trainer updates."""
    return name.startswith("consolidated") and not roles.is_metadata_file(name)


def _files_among(paths: Iterable[Path]) -> Iterator[Path]:
    """The files among them and in them. A hidden one must be asked for by name."""
    for path in paths:
        inside = (each for each in path.rglob("*") if "/." not in f"/{each.relative_to(path)}")
        yield from filter(Path.is_file, (path, *inside))


def _walk(folder: Path, whole: bool) -> Iterator[tuple[Path, bool]]:
    for entry in sorted(folder.iterdir()):
        name = entry.name
        if name.startswith("."):
            yield entry, False
        elif entry.is_dir():
            is_shunned = entry.is_symlink() or TRAINING_FOLDER.fullmatch(name.lower())
            inside = [] if is_shunned or _is_bystander(entry) else list(_walk(entry, whole))
            is_part = any(wanted and _marks_a_part(each) for each, wanted in inside)
            yield from inside if is_part else [(entry, False)]
        elif TRAINING_FILE.fullmatch(name.lower()) or not (
            roles.is_read(name) or _is_template(entry)
        ):
            yield entry, False
        elif entry.exists() or not whole:
            yield entry, entry.is_file()
        else:
            raise PulsenetError(f"{entry} links to a file that is gone. Restore or download it.")


def _is_bystander(folder: Path) -> bool:
    """Whether a subfolder lies in a whole transformers model, which has no use for it."""
    if _PART.fullmatch(folder.name) or not any(folder.parent.glob(f"model*{SUFFIX}")):
        return False
    configs = (folder.parent / name for name in (roles.CONFIG, roles.PIPELINE))
    text = "".join(map(text_of, configs))
    return '"model_type"' in text and not re.search(
        rf': *"(\./)?{re.escape(folder.name)}[/"]', text
    )


def _is_template(path: Path) -> bool:
    return bool(roles.TEMPLATE.fullmatch(f"{path.parent.name}/{path.name}"))


def _marks_a_part(path: Path) -> bool:
    """Whether a file makes its subfolder a part of the model. Any program has a config.json."""
    is_layer = path.parent.name[0].isdecimal() and (path.parent.parent / roles.PIPELINE).exists()
    is_telling = is_weights(path.name) or path.name.endswith("_config.json")
    return is_telling or is_layer or _is_template(path)


def way_to_weights(folder: Path, left_out: list[str]) -> str | None:
    """Advice for weights that lie deeper, or are in another format. None if there are none."""
    patterns = (
        "*/" * depth + name for depth in (1, 2, 3) for name in (f"*{SUFFIX}", "*_model*.bin")
    )
    found = (path for each in patterns for path in folder.glob(each) if is_weights(path.name))
    if inner := sorted({str(path.parent.relative_to(folder)) for path in found}):
        latest = max(inner, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        return f"Give one checkpoint inside it, such as {latest}/."
    others = [name for name in left_out if not TRAINING_FILE.fullmatch(Path(name).name)]
    # DeepSpeed and DCP keep their files in a folder that is left out as a whole.
    others += [
        f"{name}{each.name}"
        for name in others
        for each in folder.glob(f"{escape(name)}*")
        if name.endswith("/")
    ]
    return way_in(others)
