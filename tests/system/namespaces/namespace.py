"""A network namespace with no name, which the kernel removes once nothing uses it."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)  # `os.setns` needs Python 3.12.


class Namespace:
    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_OWN, os.O_RDONLY)
        cleanup.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Move this thread here. The sockets, threads and processes that it makes stay here."""
        with _returning():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def ip(self, *commands: str) -> None:
        self._run("ip -batch -", commands)

    def tc(self, *commands: str) -> None:
        self._run("tc -batch -", commands)

    def nft(self, *commands: str) -> None:
        self._run("nft -f -", commands)

    def sysctl(self, key: str, value: object) -> None:
        with self.inside():
            Path("/proc/sys/net", key).write_text(str(value))

    def bytes_sent(self, device: str) -> int:
        with self.inside():
            table = Path("/proc/thread-self/net/dev").read_text()
        rows = (row.split() for row in table.splitlines())
        return next(int(row[9]) for row in rows if row[0] == f"{device}:")

    def _run(self, program: str, commands: tuple[str, ...]) -> None:
        with self.inside():
            script = "\n".join([*commands, ""])
            subprocess.run(program.split(), input=script, text=True, check=True, timeout=60)


def obstacle() -> str | None:
    """Why this machine cannot run hosts in namespaces, if it cannot."""
    if not all(map(shutil.which, ["ip", "tc", "nft"])):
        return "Network namespaces need ip, tc and nft. Install iproute2 and nftables."
    try:
        with ExitStack() as cleanup:
            Namespace(cleanup)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"Network namespaces need root, with CAP_SYS_ADMIN and CAP_NET_ADMIN: {error}"
    return None


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_OWN, os.O_RDONLY)
    try:
        _check(_libc.setns(home, _CLONE_NEWNET))  # Leave only if there is a way back.
        try:
            yield
        finally:
            _check(_libc.setns(home, _CLONE_NEWNET))
    finally:
        os.close(home)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
