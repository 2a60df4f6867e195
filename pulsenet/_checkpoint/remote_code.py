"""The Python files that a checkpoint's configs name, and what those import and read.

Like transformers, it follows only relative imports. So `import secrets` sends no `secrets.py`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pulsenet._checkpoint.roles import PIPELINE
from pulsenet._os.files import read_text

_MOST_BYTES = 16 << 20
_GENERATE = "custom_generate/generate.py"
_CLASSES = re.compile(r'"(?:auto_map"\s*:\s*\{[^}]*|(?:impl|type)"\s*:\s*"[^"]*")')
_CLASS = re.compile(r'"(?:[^"]*--)?([\w.-]+)\.\w+"')
_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_VOCABULARIES = re.compile(r"(?i)vocab_files_names[^=\n]*=\s*\{[^}]*")
_FILE_NAME = re.compile(r""":\s*["']([\w.-]+)["']""")


def remote_code(folder: Path) -> set[Path]:
    """The files that a loader takes from the folder with `trust_remote_code`."""
    found: set[Path] = set()
    waiting = [folder / _GENERATE, *_named(folder)]
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_relative_to(folder) and path.is_file():
            found.add(path)
            waiting += _needed_by(path) if path.suffix == ".py" else ()
    return found


def _named(folder: Path) -> Iterator[Path]:
    if any(folder.glob("*.py")):  # A watched folder is looked at twice a second.
        for config in *folder.glob("*config.json"), folder / PIPELINE:
            for module in _CLASS.findall("".join(_CLASSES.findall(text_of(config)))):
                yield from _module(folder, module)


def _needed_by(path: Path) -> Iterator[Path]:
    code = text_of(path)
    for dots, module, names in _IMPORT.findall(code):
        package = path.parents[min(len(dots), len(path.parents)) - 1]
        for name in "", *re.findall(r"\w+", re.sub(r"#.*|\bas\s+\w+", "", names)):
            yield from _module(package, f"{module}.{name}")
    yield from map(path.parent.joinpath, _FILE_NAME.findall("".join(_VOCABULARIES.findall(code))))


def _module(package: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        yield package / f"{part}.py"
        yield (package := package / part) / "__init__.py"


def text_of(path: Path) -> str:
    """A file's text, or none if it is not there."""
    with suppress(FileNotFoundError):
        return read_text(path, _MOST_BYTES) if path.is_file() else ""
    return ""
