"""Find a folder for a client to read, and lease it until the client has a lease of its own."""

import os
from contextlib import ExitStack

import trio

from pulsenet._disk import lease
from pulsenet._errors import PulsenetError
from pulsenet._format.control import Locate, Located
from pulsenet._store.replica import Copy
from pulsenet_daemon import waiting
from pulsenet_daemon.node import Node


async def locate(node: Node, request: Locate, held: ExitStack) -> Located:
    current = await _untouched_copy(node, request)
    record, folder = current.record, current.folder
    if request.version and request.version != record.version:
        if not (rebuilt := await node.reconciler.rebuild(request.version)):
            oldest = min(node.replica.holdings.anchors, default=record.version)
            raise PulsenetError(
                f"Version {request.version} is no longer kept, here or by a neighbour. "
                f"This node has versions {oldest} to {record.version}."
            )
        record, folder = rebuilt
    if (descriptor := lease.hold(folder.path)) is not None:
        held.callback(os.close, descriptor)
    return Located(record, str(folder.path), folder.manifest.encode())


async def _untouched_copy(node: Node, request: Locate) -> Copy:
    """The loop looks at the copy only between jobs, so look again before handing it out."""
    replica, suspect = node.replica, None
    began, reported = trio.current_time(), request.damaged

    def obstacle() -> str | None:
        lacking = waiting.lack(node, request.version or 1)
        is_idle = node.has_asked_around and node.condition()[0] not in ("syncing", "repairing")
        if lacking and is_idle and not request.patient:
            raise PulsenetError(lacking)
        return lacking or ("The weights are being checked." if replica.current is suspect else None)

    while True:
        left = request.timeout and max(began + request.timeout - trio.current_time(), 0)
        await waiting.until_clear(node, obstacle, left)
        if copy := replica.current:
            is_touched = copy.stamps != await trio.to_thread.run_sync(copy.folder.stamps)
            if not is_touched and str(copy.folder.path) != reported:
                return copy
            suspect, reported = copy, None
            replica.doubt(copy)
            node.changes.notify()
