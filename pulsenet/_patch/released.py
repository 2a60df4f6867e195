"""The base of a patch file from 0.1.0, whose hash also covers text files that no loader reads.

These rules are frozen copies. They must not follow the ones by which files are chosen today.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from pulsenet._checkpoint.pickles import converted_stem, is_pickled
from pulsenet._format.safetensors import SUFFIX

_TAKEN = re.compile(
    r".*\.(safetensors|json|jinja2?|txt|model(\.v\d+\w*)?|tiktoken|spm|bpe|vocab|codes|py|md)"
    r"|licen[cs]e|notice"
)
_SHUNNED_FILE = re.compile(
    r"zero_to_fp32\.py|(?!.*\.py$)("
    r"(optim|(.*[._-])?(optimizer|optim_states?)|scheduler(?!_config)|scaler|rng_state"
    r"|random_states|trainer_state|training_args|\w+_results|stdout|stderr|nohup)([._-].*)?"
    r"|(.*[._-])?logs?([._-].*)?\.(txt|json|md))"
    r"|.*(secret|credential|password|ticket|service.account|api.?key|token\.).*(txt|json|md)"
)
_SHUNNED_FOLDER = re.compile(
    r"(.*[-_])?((checkpoint|ckpt)s?\d*|(step|epoch|iter)[-_]?\d+)([-_].*)?|optim(izer)?([-_].*)?"
    r"|snapshots|runs|logs?|wandb|tensorboard|mlruns|completions|original|onnx|openvino|coreml"
    r"|__pycache__|lost\+found"
)


def released_base(folder: Path) -> dict[str, Path]:
    """The files that 0.1.0 took of a folder, by their names in the version."""
    found = {path.relative_to(folder).as_posix(): path for path in _walk(folder)}

    def is_needless(name: str) -> bool:
        stem = converted_stem(name)
        return any(each.startswith(stem) and each.endswith(SUFFIX) for each in found)

    return {name: found[name] for name in found if not (is_pickled(name) and is_needless(name))}


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.glob("[!.]*")):
        name = entry.name.lower()
        is_taken = _TAKEN.fullmatch(name) and not _SHUNNED_FILE.fullmatch(name)
        if entry.is_dir() and not (entry.is_symlink() or _SHUNNED_FOLDER.fullmatch(name)):
            yield from _walk(entry)
        elif entry.is_file() and (is_taken or is_pickled(entry.name)):
            yield entry
