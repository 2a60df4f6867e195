"""Read a node's TOML file, as people save it."""

import os
import tomllib
from pathlib import Path

from pulsenet._errors import UsageError
from pulsenet._os import files

_MOST_BYTES = 1 << 20


def config_path(given: str | os.PathLike[str] | None = None) -> Path | None:
    chosen = os.environ.get("PULSENET_CONFIG") or None if given is None else given
    return None if chosen is None else files.given_path(chosen).absolute()


def read_config(path: Path) -> dict[str, object]:
    """The values by their flags' names. No error quotes the file, which may hold a ticket."""
    try:
        is_too_large = path.stat().st_size > _MOST_BYTES
        text = files.read_text(path, _MOST_BYTES)
    except OSError as error:
        raise UsageError(
            f"The config file {path} cannot be read: {error.strerror}. "
            "Check --config or PULSENET_CONFIG."
        ) from None
    if is_too_large:
        raise UsageError(f"{path} is over 1 MiB, so it is no config file. Check the path.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        advice = 'Give each key once, with its text in straight quotes, as in: max-disk = "60GB"'
        if "\xa0" in text:  # Which comes with a copy from a web page, and cannot be seen.
            advice = f"It has a no-break space: type a plain one. {advice}"
        raise UsageError(f"{path} is not TOML: {error}. {advice}") from None
    values: dict[str, object] = {}
    for spelled, value in table.items():
        if (key := spelled.lower().replace("_", "-")) in values:
            raise UsageError(f"{path} gives {key[:80]!r} twice. Give it once.")
        if "\ufffd" in str(value):
            raise UsageError(f"{key[:80]!r} in {path} is not UTF-8. Save the file as UTF-8.")
        values[key] = value
    return values


def configured_data_folder(config: str | None = None) -> Path | None:
    """What that file gives, or else the one in PULSENET_CONFIG."""
    if not (path := config_path(config)) or (folder := read_config(path).get("data-dir")) is None:
        return None
    if not isinstance(folder, str):
        raise UsageError(f"data-dir in {path} takes a path in quotes. Correct it.")
    return path.parent / files.given_path(folder)
