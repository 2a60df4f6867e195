"""The base of a patch file from 0.1.0, whose hash also covers text files that no loader reads."""

import re
from glob import escape
from pathlib import Path

from pulsenet._checkpoint.selection import TRAINING_FILE, TRAINING_FOLDER, choose

_TAKEN = re.compile(
    r"(?!\.).*\.(safetensors|json|jinja2?|txt|model(\.v\d+\w*)?|tiktoken|spm|bpe|vocab|codes|py|md)"
    r"|licen[cs]e|notice"
)
_SHUNNED = re.compile(
    rf"zero_to_fp32\.py|(?!.*\.py$)({TRAINING_FILE.pattern}|(.*[._-])?logs?([._-].*)?\.(txt|json|md))"
    r"|.*(secret|credential|password|ticket|service.account|api.?key|token\.).*(txt|json|md)"
)


def released_base(path: Path) -> tuple[str, ...]:
    """The globs that add those files to what is chosen today."""
    chosen = choose(path, whole=False, pickled=False).files if path.is_dir() else {}
    names = (each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
    return tuple(escape(name) for name in names if name not in chosen and _was_taken(name))


def _was_taken(name: str) -> bool:
    *folders, last = name.lower().split("/")
    is_hidden = any(each.startswith(".") or TRAINING_FOLDER.fullmatch(each) for each in folders)
    return bool(_TAKEN.fullmatch(last)) and not (is_hidden or _SHUNNED.fullmatch(last))
