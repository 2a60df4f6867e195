"""What a running engine was built from, and so which versions it can take."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pulsenet._checkpoint.config import Config
from pulsenet._format import messages
from pulsenet._format.hashing import digest
from pulsenet._os import files
from pulsenet._store.link import CURRENT
from pulsenet_daemon.engines.builds import build_at
from pulsenet_daemon.engines.compatibility import Build, Head, completed, misfit, structure_of
from pulsenet_daemon.settings import Settings

FOLDER = "engines"
_MOST_CHANGES = 16


class Start(NamedTuple):
    """What an engine says of the way that it was started."""

    model: str  # A folder as the engine sees it, or a name on the Hub.
    run: str = ""  # Another at each start.
    time: float | None = None
    config: Config | None = None
    head: Head | None = None


def state_file(engine: str, settings: Settings) -> Path:
    """Where the node keeps what it knows of an engine, which outlasts the node's restart."""
    return settings.data_dir / FOLDER / digest(engine.encode()).hex()[:16]


class Origin:
    """The builds that one run of an engine may have. Its methods read and write files."""

    def __init__(self, engine: str, settings: Settings) -> None:
        self._settings, self._path = settings, state_file(engine, settings)
        self._changes: deque[tuple[float, Build]] = deque(maxlen=_MOST_CHANGES)
        self._known = files.read_hint(self._path, Build)

    def note_current(self, build: Build) -> None:
        """Remember when `current` came to have another build, as it may while an engine starts."""
        if not self._changes or self._changes[-1][1] != build:
            self._changes.append((time.time(), build))

    def misfit(self, start: Start, is_new: bool, wanted: Build) -> str | None:
        """What the engine cannot take of a version. `is_new` means that it has never switched."""
        known = self._known
        if not known or (known.run != start.run if known.run and start.run else is_new):
            known = Build({}, run=start.run, started_from=tuple(self._candidates(start)))
        self._store(known)  # `current` will have moved on by the time that this node restarts.
        builds = (replace(b, head=start.head or b.head) for b in (*known.started_from, known))
        return next(filter(None, (misfit(build, wanted) for build in builds)), None)

    def note_taken(self, build: Build) -> None:
        """Add what a version that the engine has taken shows of it."""
        self._store(completed(self._known or Build({}), build))

    def _store(self, known: Build) -> None:
        if known != self._known:
            self._known = known
            with suppress(OSError):  # The engine can be switched all the same.
                self._path.parent.mkdir(exist_ok=True)
                files.write_file(self._path, messages.encode(known), durable=False)

    def _candidates(self, start: Start) -> list[Build]:
        """The builds that a new engine may have. It must be able to take a version in each case."""
        builds = [structure_of(start.config or {})]
        if not (folder := self._folder(start.model)):
            return builds
        if (
            folder.name == CURRENT
            and folder.parent.resolve() == self._settings.weights_dir.resolve()
        ):
            earlier = [build for at, build in self._changes if at <= (start.time or time.time())]
            later = [build for _, build in self._changes][len(earlier) :]
            return builds + earlier[-1:] + later
        return [*builds, build_at(folder)]

    def _folder(self, model: str) -> Path | None:
        """Where this node sees the engine's folder, if it does."""
        path, mount = Path(model), self._settings.engine_path
        if mount:
            return self._settings.weights_dir / path.name if path.parent == mount else None
        return path if path.is_absolute() else _in_hub_cache(model)


def _in_hub_cache(model: str) -> Path | None:
    home = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"))
    folder = cache / "--".join(["models", *model.split("/")])
    with suppress(OSError, ValueError):
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()
    return None
