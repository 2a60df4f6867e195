"""What `--http` serves: probes, metrics, status and a page. See docs/reference/monitoring.md."""

import logging
import socket

from pulsenet_daemon import p2p
from pulsenet_daemon.node import Node
from pulsenet_daemon.status.web import server
from pulsenet_daemon.status.web.routes import Routes

__all__ = ["listen", "serve"]

log = logging.getLogger("pulsenet.web")


def listen(host: str, port: int) -> socket.socket:
    return p2p.listen(host, port, "--http")


async def serve(node: Node, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("The status page is at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
    await server.serve(listener, Routes(node).answer)
