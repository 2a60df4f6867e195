"""Start a node on libp2p, and run it until it is told to stop.

Whatever can refuse the start is checked before anything is written.
"""

import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import trio

from pulsenet import _codec
from pulsenet._checkpoint.seed import seed_files
from pulsenet._checkpoint.selection import is_metadata_file, select
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import UsageError
from pulsenet._format.control import Progress, Status
from pulsenet._format.invitation import check_name
from pulsenet._format.ticket import Ticket
from pulsenet._format.wire import Contact
from pulsenet._os import files
from pulsenet._os.control_socket import SOCKET
from pulsenet._store import home
from pulsenet_daemon import p2p
from pulsenet_daemon.api import server
from pulsenet_daemon.node import TICK_SECONDS, Node
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.status import web
from pulsenet_daemon.status.systemd import Notifier
from pulsenet_daemon.tasks import explained
from pulsenet_daemon.trainer import keyfile, publication

log = logging.getLogger("pulsenet.node")

_PROGRESS_SECONDS = 0.2
_COMPILE_GRACE_SECONDS = 1.4  # For all else to end, when a stop finds the kernels compiling.


def run(
    settings: Settings,
    ticket: Ticket | None,
    on_start: Callable[[Status], None],
    on_progress: Callable[[Progress | None], None],
) -> None:
    data, weights = settings.data_dir, settings.weights_dir
    check_name(settings.name)
    for address in settings.peers:
        p2p.check_address(address)
    advertised = [p2p.endpoint_of(*each) for each in settings.advertised]
    with explained(), ExitStack() as stack:
        home.check_free(data, "data")
        home.check_weights_folder(weights, data)
        if settings.role == "trainer":
            identity = keyfile.trainer_identity(data, settings.key_file)
        else:
            identity = home.peer_identity(data, ticket)
        metadata_files = stack.enter_context(open_all(_check_folders(settings)))
        listener = stack.enter_context(p2p.listen(*settings.listen))
        page = stack.enter_context(web.listen(*settings.http)) if settings.http else None

        stack.enter_context(home.occupy(data, "data", 0o750))
        stack.enter_context(home.occupy(weights, "weights", 0o755))
        is_first_start = not home.has_identity(data)
        keyfile.save_identity(data, settings.key_file, identity)
        if is_first_start and identity.channel_secret:
            is_old = home.is_unrecovered(data)
            log.info("The key file's channel is taken over." if is_old else "The channel is new.")
        files.allow_many_open_files()
        node = Node(settings, identity, p2p.peer_id_of(identity.peer_secret))
        node.metadata_files = metadata_files
        local = stack.enter_context(server.listening(data))
        trio.run(_run, node, listener, advertised, local, page, on_start, on_progress)
    log.info("Stopped.")
    gc.freeze()  # Or most of the time to exit goes on collecting numba's and libp2p's objects.


def _check_folders(settings: Settings) -> dict[str, Path]:
    """Give the base's files that go with every version."""
    if settings.key_file and settings.key_file.resolve().is_relative_to(settings.weights_dir):
        raise UsageError("The weights folder is shared with engines. Put the key file elsewhere.")
    # A seed may be deleted once it has served, and that must not keep the node from restarting.
    if settings.seed and not home.read_position(settings.data_dir).version:
        seed_files(settings.seed)
    paths = select(settings.base).files if settings.base else {}
    if paths:
        with open_all(paths) as descriptors:
            Source(descriptors)
    return {name: path for name, path in paths.items() if is_metadata_file(name)}


async def _run(
    node: Node,
    listener: socket.socket,
    advertised: list[str],
    local: socket.socket,
    page: socket.socket | None,
    on_start: Callable[[Status], None],
    on_progress: Callable[[Progress | None], None],
) -> None:
    async def show_progress() -> None:
        while True:
            on_progress(progress := node.activity.progress)
            await trio.sleep(_PROGRESS_SECONDS if progress else TICK_SECONDS)

    def leave_compile_behind() -> None:
        """Nothing can interrupt it, or the threads that wait for it. No exit loses data."""
        try:
            on_progress(None)
            (node.settings.data_dir / SOCKET).unlink(missing_ok=True)
            log.info("Stopped.")
        finally:
            os._exit(0)

    def warm() -> None:
        _codec.warm()
        cut_off.cancel()

    cut_off = threading.Timer(_COMPILE_GRACE_SECONDS, leave_compile_behind)
    systemd = Notifier()
    identity, channel = node.identity, node.identity.ticket.credential.channel
    topic = f"pulsenet/{channel.hex()}"
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            p2p.open_transport(
                identity.peer_secret, listener, topic, node, advertised
            ) as node.transport,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(trio.to_thread.run_sync, warm)
            nursery.start_soon(node.run)
            if identity.channel_secret:
                nursery.start_soon(publication.run, node, identity.channel_secret)
            if node.settings.mdns:
                from pulsenet_daemon.mesh import mdns

                own = Contact(node.id, node.settings.role, tuple(node.transport.addresses))
                nursery.start_soon(mdns.run, channel, own, node.book.hear)
            nursery.start_soon(server.serve, node, local)
            if page:
                nursery.start_soon(web.serve, node, page)
            nursery.start_soon(show_progress)
            on_start(node.status())
            nursery.start_soon(systemd.keep_informed, node)
            await anext(signals)
            systemd.tell_stopping()
            cut_off.start()
            await node.say_farewell()
            nursery.cancel_scope.cancel()
