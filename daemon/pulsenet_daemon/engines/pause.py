"""Whether an engine's pause is this node's. It is a file, so it outlasts the node's restart."""

import os
from contextlib import suppress
from pathlib import Path


class OwnPause:
    def __init__(self, path: Path) -> None:
        self._path, self.is_set = path, os.path.lexists(path)

    def set(self, is_set: bool) -> None:
        self.is_set = is_set
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch() if is_set else self._path.unlink()
