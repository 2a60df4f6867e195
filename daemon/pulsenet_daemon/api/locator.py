"""Find a folder for a client to read, and lease it until the client has a lease of its own."""

import os
from contextlib import ExitStack

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import NotKeptError, PulsenetError
from pulsenet._format.control import Locate, Located
from pulsenet._format.holdings import Holdings
from pulsenet._format.record import Record
from pulsenet._os import lease
from pulsenet._store.replica import Copy
from pulsenet_daemon.api import waits
from pulsenet_daemon.node import Node


async def locate(node: Node, request: Locate, held: ExitStack) -> Located:
    record, folder = await held_version(node, request, held)
    return Located(record, str(folder.path), folder.manifest.encode())


async def held_version(node: Node, request: Locate, held: ExitStack) -> tuple[Record, Folder]:
    def hold(folder: Folder) -> None:
        if (descriptor := lease.hold(folder.path)) is not None:
            held.callback(os.close, descriptor)

    current = await _untouched_copy(node, request)
    if not request.version or request.version == current.record.version:
        hold(current.folder)
        return current.record, current.folder
    if rebuilt := await node.reconciler.rebuild(request.version, hold):
        return rebuilt
    raise NotKeptError(
        f"Version {request.version} is not kept, here or by a neighbour. "
        f"This node has {_versions_kept(node.replica.holdings)}."
    )


def _versions_kept(own: Holdings) -> str:
    ends = {first - 1: last for first, last in own.patches}
    runs: dict[int, int] = {}  # From the last version of each to its first.
    for start in sorted({*own.anchors, *own.copies}):
        last = next((end for base, end in ends.items() if base <= start < end), start)
        runs.setdefault(last, start)
    spans = [str(last) if first == last else f"{first} to {last}" for last, first in runs.items()]
    return f"version{'s' * (spans != [str(*own.copies)])} {', '.join(spans)}"


async def _untouched_copy(node: Node, request: Locate) -> Copy:
    """The loop looks at the copy only between jobs, so look again before handing it out."""
    replica, suspect = node.replica, None
    began, reported = trio.current_time(), request.damaged

    def obstacle() -> str | None:
        lacking = waits.lack(node, node.verified, request.version or 1)
        is_idle = node.has_asked_around and node.condition()[0] not in ("syncing", "repairing")
        if lacking and is_idle and not request.patient:
            raise PulsenetError(lacking)
        return lacking or ("The weights are being checked." if replica.current is suspect else None)

    while True:
        left = request.timeout and max(began + request.timeout - trio.current_time(), 0)
        await waits.until_clear(node, obstacle, left)
        if copy := replica.current:
            is_touched = copy.stamps != await trio.to_thread.run_sync(copy.folder.stamps)
            if not is_touched and str(copy.folder.path) != reported:
                return copy
            suspect, reported = copy, None
            replica.mark_suspect(copy)
            node.changes.notify()
