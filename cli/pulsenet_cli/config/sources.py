"""Choose each setting's value: from its flag, else its variable, else the file."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from pulsenet._errors import UsageError
from pulsenet._format.budget import Budget
from pulsenet._os.config_file import config_path, read_config
from pulsenet._views.budget.options import check_budget
from pulsenet_cli.output import terminal
from pulsenet_daemon.settings import BUDGET, KEYS, TICKET
from pulsenet_daemon.settings.schema import Setting
from pulsenet_daemon.settings.values import parse_path

# `hold` and --exec set these, and so does Kubernetes for a service named pulsenet.
_NO_SETTING = re.compile(
    r"PULSENET_(CONFIG|PATH|VERSION|STEP|HASH|LABELS|(\w+_)?(SERVICE_HOST|PORT(_\w+)?))"
)


class Precedence(IntEnum):
    DEFAULT = 0
    FILE = 1
    VARIABLE = 2
    FLAG = 3


@dataclass(frozen=True)
class Choice:
    value: Any
    precedence: Precedence
    origin: str  # What an error calls the flag, variable or key.


Chosen = Mapping[str, Choice]


def choose(settings: Sequence[Setting], flags: Mapping[str, Any], config: Path | None) -> Chosen:
    """Each setting's choice, by key. In `flags`, None means that a flag is not given."""
    path = config_path(config)
    file = read_config(path) if path else {}
    for key in file:
        if key not in KEYS:
            nearest = _nearest(key, KEYS)
            advice = f"Did you mean {nearest}?" if nearest else "The keys are the flags' names."
            raise UsageError(f"{path} has the unknown key {key[:80]!r}. {advice}")
    if path:  # The Python API, and any command that is run, must find the same file.
        os.environ["PULSENET_CONFIG"] = str(path)
    return {each.key: _choose(each, flags.get(each.key), path, file) for each in settings}


def chosen_budget(chosen: Chosen) -> Budget:
    given = {each.identifier: chosen[each.key].value for each in BUDGET}
    return check_budget(**{name: value for name, value in given.items() if value != ()})


def _choose(setting: Setting, flag: Any, path: Path | None, file: Mapping[str, object]) -> Choice:
    given: object
    metavar, parse_text, repeats = setting.syntax
    flag_name = f"the {setting.key} argument" if setting is TICKET else f"--{setting.key}"
    if flag is not None:
        given, precedence, origin = flag, Precedence.FLAG, flag_name
    elif text := os.environ.get(setting.variable, "").strip():
        given = re.findall(r"[^,\s]+", text) if repeats else text
        precedence, origin = Precedence.VARIABLE, setting.variable
    elif setting.key in file:
        given, precedence, origin = file[setting.key], Precedence.FILE, f"{setting.key} in {path}"
    else:
        return Choice(setting.default_value(), Precedence.DEFAULT, flag_name)

    def parse(item: object) -> object:
        is_misplaced_switch = isinstance(item, bool) and metavar
        if not isinstance(item, str | int | float) or is_misplaced_switch:
            raise UsageError(f"{origin} takes {metavar or 'true or false'}. Correct it.")
        if not str(item).strip() or "\0" in str(item):
            raise UsageError(f"{origin} is empty or holds a NUL. Correct it, or leave it out.")
        value = parse_text(origin, str(item))
        if path and precedence is Precedence.FILE and parse_text is parse_path:
            return path.parent / str(value)
        return value

    items = given if isinstance(given, list) else [given]
    return Choice(tuple(map(parse, items)) if repeats else parse(given), precedence, origin)


def _nearest(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word[:80], known, 1, cutoff)), None)


def check_strays(command: str, settings: Sequence[Setting], config: Path | None) -> None:
    """Refuse another command's key in the file. A stray variable is only noted: others set some."""
    if path := config_path(config):
        for key in sorted(read_config(path).keys() - {each.key for each in settings}):
            raise UsageError(
                f"{key} in {path} is not a setting of `pulsenet {command}`. Remove it, or run "
                f"`pulsenet {'join' if command == 'serve' else 'serve'}`."
            )
    known = {each.variable.removeprefix("PULSENET_") for each in KEYS.values()} | {"CONFIG"}
    for name in sorted(os.environ):
        word = name.removeprefix("PULSENET_")
        is_stray = word != name and word not in known and not _NO_SETTING.fullmatch(name)
        if is_stray and (nearest := _nearest(word, known, 0.75)):
            terminal.note(f"{name} is no setting, and is ignored. Did you mean PULSENET_{nearest}?")
