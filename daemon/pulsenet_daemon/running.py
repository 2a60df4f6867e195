"""Start a node on libp2p, and run it until it is told to stop.

Whatever can refuse the start is checked before anything is written.
"""

import logging
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack

import trio

from pulsenet import _codec
from pulsenet._disk import files
from pulsenet._format.control import Progress, Status
from pulsenet._format.invitation import check_name
from pulsenet._format.ticket import Ticket
from pulsenet._store import home
from pulsenet_daemon import control, p2p
from pulsenet_daemon.node import Node
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.work import explained

log = logging.getLogger("pulsenet.node")

_PROGRESS_SECONDS = 0.2


def run(
    settings: Settings,
    ticket: Ticket | None,
    listen: tuple[str, int],
    on_start: Callable[[Status], None],
    on_progress: Callable[[Progress | None], None],
) -> None:
    data, weights = settings.data_dir, settings.weights_dir
    check_name(settings.name)
    for address in settings.peers:
        p2p.check_address(address)
    with explained(), ExitStack() as stack:
        home.check_free(data, "data")
        home.check_weights_folder(weights, data)
        is_trainer = settings.role == "trainer"
        identity = home.trainer_identity(data) if is_trainer else home.peer_identity(data, ticket)
        listener = stack.enter_context(p2p.listen(*listen))

        stack.enter_context(home.occupy(data, "data", 0o750))
        stack.enter_context(home.occupy(weights, "weights", 0o755))
        home.save_identity(data, identity)
        files.allow_many_open_files()
        node = Node(settings, identity)
        local = stack.enter_context(control.listening(data))
        trio.run(_run, node, listener, local, on_start, on_progress)
    log.info("Stopped.")


async def _run(
    node: Node,
    listener: socket.socket,
    local: socket.socket,
    on_start: Callable[[Status], None],
    on_progress: Callable[[Progress | None], None],
) -> None:
    async def show_progress() -> None:
        while True:
            on_progress(node.activity.progress)
            await trio.sleep(_PROGRESS_SECONDS)

    topic = f"pulsenet/{node.identity.ticket.membership.channel.hex()}"
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            p2p.open_transport(node.identity.peer_secret, listener, topic, node) as node.transport,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(trio.to_thread.run_sync, _codec.warm)
            nursery.start_soon(node.run)
            nursery.start_soon(control.serve, node, local)
            nursery.start_soon(show_progress)
            on_start(node.status())
            await anext(signals)
            nursery.cancel_scope.cancel()
