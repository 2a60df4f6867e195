"""Let only one node on a host switch an engine.

The claim is the name of an abstract socket, so it needs no shared folder and ends with the process.
"""

import errno
import re
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from pulsenet._format.hashing import digest
from pulsenet_daemon.engines.engine import InUseError

_NAME_BYTES = 107


def claim(engine: str, url: str, owner: str) -> ExitStack:
    """Hold the engine until the result is closed, or raise with the name of its owner."""
    name = f"pulsenet-engine-{digest(_identity(url).encode()).hex()[:12]}"
    with ExitStack() as held:
        try:
            # The second name is only there for others to read.
            for each in name, f"{name} {owner}":
                sock = held.enter_context(socket.socket(socket.AF_UNIX))
                sock.bind(b"\0" + each.encode("ascii", "replace")[:_NAME_BYTES])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise InUseError(
                f"The engine {engine} is switched by {_owner(name)}. "
                "Stop that node, or give this one an engine of its own."
            ) from None
        return held.pop_all()


def _identity(url: str) -> str:
    """The same for every way to spell an address of this host."""
    parts = urlsplit(url)
    host, port = parts.hostname, parts.port or parts.scheme
    with suppress(OSError, UnicodeError):
        family, _, _, _, address = socket.getaddrinfo(host, 0)[0]
        host = str(address[0])
        with socket.socket(family) as probe:
            probe.bind(address)
        host = "localhost" if not re.match(r"127\.(?!0\.0\.1$)", host) else host
    return f"{host}:{port}{parts.path.rstrip('/')}"


def _owner(name: str) -> str:
    with suppress(OSError):
        if found := re.search(f"@{name} (.*)", Path("/proc/net/unix").read_text(errors="replace")):
            return found[1]
    return "another node on this host"
