"""One file with the delta between two versions, for all the engines of a host."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

from pulsenet._patch.delta import DeltaFile, NoDeltaError, write_merged
from pulsenet._store.replica import Replica
from pulsenet_daemon.engines.engine import Version


@dataclass
class _Shared:
    lock: trio.Lock = field(default_factory=trio.Lock)
    file: DeltaFile | None = None
    users: int = 0


class DeltaFiles:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._merged: dict[tuple[bytes, bytes], _Shared] = {}

    def want(self, engine: str, *versions: Version | None) -> None:
        """Have the node keep the deltas that lead on from these versions."""
        self._replica.deltas.want(engine, [each.record.state for each in versions if each])

    @asynccontextmanager
    async def between(self, old: Version, new: Version) -> AsyncIterator[DeltaFile]:
        """Yield the file, which lies beside the copies. Those of several steps are merged."""
        key = old.record.state, new.record.state
        if (chain := self._replica.deltas.between(*key)) is None:
            raise NoDeltaError(
                f"The node has no delta from version {old.record.version}. Too many weights have "
                "changed, the tensors differ, the disk is short of room, or it took another route."
            )
        if len(chain) == 1:
            yield chain[0]
            return
        shared = self._merged.setdefault(key, _Shared())
        shared.users += 1
        try:
            async with shared.lock:
                if not shared.file:
                    shared.file = await trio.to_thread.run_sync(self._merge, chain, old, new)
            yield shared.file
        finally:
            shared.users -= 1
            if not shared.users and (file := self._merged.pop(key).file):
                file.path.unlink(missing_ok=True)

    def _merge(self, chain: Sequence[DeltaFile], old: Version, new: Version) -> DeltaFile:
        layout, replica = new.folder.manifest.layout, self._replica
        room = replica.room_for_deltas(layout)
        folder = new.folder.path.parent
        with replica.deltas.writing(folder, old.record.state, layout, room, False) as writer:
            write_merged(chain, writer)
            if not (file := writer.finish(new.record.state)):
                raise NoDeltaError("The disk has no room to merge the deltas of several steps.")
        return file
