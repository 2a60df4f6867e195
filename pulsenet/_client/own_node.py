"""A trainer's node that lives no longer than the process that started it."""

import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec

from pulsenet._client.connection import Client
from pulsenet._errors import NoNodeError, PulsenetError, UsageError
from pulsenet._format import control

log = logging.getLogger("pulsenet")

_START_SECONDS = 120
_STOP_SECONDS = 20
_POLL_SECONDS = 0.1
_CREDENTIALS = struct.Struct("3i")
_SYSTEMDS = "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"  # They are meant for the trainer.
_PR_SET_PDEATHSIG = 1
_PROGRAM = f"""
import ctypes, os, sys
ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, {signal.SIGTERM:d})
if os.getppid() == int(sys.argv.pop(1)):  # Or the parent has died already.
    sys.argv[0] = "pulsenet"
    from pulsenet_cli.main import main
    main()
"""


class OwnNode:
    def __init__(self, client: Client, options: Sequence[str]) -> None:
        if find_spec("libp2p") is None:
            raise PulsenetError(
                "Only pulsenet's clients are installed here, so no node can start. "
                "Install pulsenet with its dependencies, or run `pulsenet serve` from elsewhere."
            )
        self._client, self._said = client, deque[str](maxlen=12)
        command = [sys.executable, "-P", "-c", _PROGRAM, str(os.getpid()), "serve"]
        command += *options, "--data-dir", str(client.data_dir)
        started = Future[subprocess.Popen[str]]()
        self._keeper = threading.Thread(
            target=self._keep, args=(command, started), name="pulsenet-node", daemon=True
        )
        self._keeper.start()
        self._process = started.result()
        try:
            self._await_start()
        except BaseException:
            self.stop()
            raise

    def linger(self, seconds: float) -> None:
        """Wait until another node holds the head, so that it outlives this one."""
        deadline, has_said = time.monotonic() + seconds, False
        with suppress(PulsenetError):  # A node that is gone has nothing more to give.
            while (head := self._unshared_head()) is not None:
                if time.monotonic() >= deadline:
                    log.warning(
                        "No other node has version %d. It is kept in %s: run `pulsenet serve` "
                        "there for peers to fetch it.",
                        head,
                        self._client.data_dir,
                    )
                    return
                if not has_said:
                    log.warning("Waiting up to %g s for a peer to have version %d.", seconds, head)
                    has_said = True
                time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()

    def _keep(self, command: list[str], started: Future[subprocess.Popen[str]]) -> None:
        """Start the node and log its output. The kernel stops the node when this thread ends."""
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env={name: text for name, text in os.environ.items() if name not in _SYSTEMDS},
                start_new_session=True,  # Ctrl-C is for the trainer, which may still publish.
            )
        except (OSError, ValueError) as error:
            started.set_exception(PulsenetError(f"The node did not start: {error}"))
            return
        started.set_result(process)
        with process:
            for line in process.stdout or ():
                self._said.append(line.rstrip())
                log.getChild("node").info("%s", line.rstrip())

    def _await_start(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_listening():
            self._keeper.join(_POLL_SECONDS)
            if not self._keeper.is_alive() or time.monotonic() > deadline:
                kind = UsageError if self._process.poll() == 2 else PulsenetError
                raise kind("\n".join(["The node did not start.", *self._said]))

    def _is_listening(self) -> bool:
        """Whether this node answers on the socket. Another node may have the folder."""
        with suppress(NoNodeError), self._client.connect(startup=0) as connection:
            other = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            return bool(_CREDENTIALS.unpack(other)[0] == self._process.pid)
        return False

    def _unshared_head(self) -> int | None:
        status = self._client.call(control.GetStatus(), control.Status, silence=_STOP_SECONDS)
        is_shared = any((peer.version or 0) >= (status.head or 0) for peer in status.peers)
        return None if is_shared else status.head
