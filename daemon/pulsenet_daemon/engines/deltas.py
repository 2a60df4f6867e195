"""The delta between two versions, written once for all the engines of a host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._os import files
from pulsenet._patch.delta import write_changes
from pulsenet_daemon.tasks import Activity


@dataclass
class _Shared:
    path: Path
    lock: trio.Lock = field(default_factory=trio.Lock)
    digest: bytes | None = None
    users: int = 0


class DeltaFiles:
    def __init__(self) -> None:
        self._files: dict[tuple[Path, Path], _Shared] = {}

    @asynccontextmanager
    async def between(self, old: Folder, new: Folder) -> AsyncIterator[tuple[Path, bytes]]:
        """Yield the delta's file, which lies beside the two folders, and its hash."""
        key = old.path, new.path
        shared = self._files.setdefault(key, _Shared(files.hidden(new.path.parent)))
        shared.users += 1
        try:
            async with shared.lock:
                write = partial(write_changes, old, new, shared.path)
                shared.digest = shared.digest or await Activity().run("Comparing", write)
            yield shared.path, shared.digest
        finally:
            shared.users -= 1
            if not shared.users:
                self._files.pop(key).path.unlink(missing_ok=True)
