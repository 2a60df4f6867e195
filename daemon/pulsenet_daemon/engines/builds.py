"""Store what each running engine was built from, since an engine outlasts the node's restart."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import PulsenetError
from pulsenet._format import messages
from pulsenet._format.hashing import digest
from pulsenet._os import files
from pulsenet_daemon.engines.compatibility import Build, build_of

FOLDER = "engines"
_CONFIG_BYTES = 16 << 20


def build_in(folder: Folder) -> Build:
    if "adapter_config.json" in folder.files:
        raise PulsenetError(
            "The version is a LoRA adapter, which --engine cannot load. "
            "Publish it merged, or load it with --exec."
        )
    return build_of(read_config(folder.path), folder.manifest.layout.tensors)


def read_config(folder: Path) -> dict[str, Any]:
    """Return the folder's config, or an empty one. A reload does without it too."""
    try:
        # Some configs hold Infinity, which only this parser takes.
        config = json.loads(files.read_file(folder / "config.json", _CONFIG_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


class Builds:
    """A cache of builds, by engine. Without it, only what the engine reports is checked."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / FOLDER

    def get(self, engine: str) -> Build | None:
        return files.read_hint(self._path(engine), Build)

    def keep_first(self, engine: str, build: Build) -> None:
        if not self.get(engine):
            with suppress(OSError):  # The engine has switched all the same.
                self._folder.mkdir(exist_ok=True)
                files.write_file(self._path(engine), messages.encode(build), durable=False)

    def forget(self, engine: str) -> None:
        self._path(engine).unlink(missing_ok=True)

    def _path(self, engine: str) -> Path:
        return self._folder / digest(engine.encode()).hex()[:16]
