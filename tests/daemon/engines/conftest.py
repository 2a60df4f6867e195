import os
import socket
from functools import partial

import httpx
import pytest
import trio

from system.node.conftest import cluster, unnoticed  # noqa: F401


class Wire:
    """Carries a node's calls to mocks, by host name, on the mock clock."""

    def __init__(self):
        self.mocks, self.down, self.delay = {}, set(), lambda host, path: 0

    def plug(self, kind, mock):
        """Gives the entry for `engines`."""
        self.mocks[host := f"engine-{os.getpid()}-{len(self.mocks)}"] = mock
        return kind, f"http://{host}"

    async def __call__(self, request):
        host, target = request.url.host, request.url.raw_path.decode()
        if self.mocks[host] in self.down:
            raise httpx.ConnectError("refused")
        await trio.sleep(self.delay(self.mocks[host], request.url.path))
        status, reply = self.mocks[host].handle(
            request.method, target, request.content, request.headers
        )
        return httpx.Response(status, json=reply)


@pytest.fixture
def wire(monkeypatch):
    transport = httpx.MockTransport(wire := Wire())
    monkeypatch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport))
    monkeypatch.setattr(
        socket, "getaddrinfo", partial(socket.getaddrinfo, flags=socket.AI_NUMERICHOST)
    )
    return wire
