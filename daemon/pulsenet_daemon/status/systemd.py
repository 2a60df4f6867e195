"""Tell systemd that the node is ready, how it is doing, and that it is alive. See sd_notify(3)."""

import logging
import os
import socket

import trio

from pulsenet._format.wire import State
from pulsenet_daemon.status.health import Health
from pulsenet_daemon.tasks import Changes

log = logging.getLogger("pulsenet.node")

_STATUS_SECONDS = 2
_STATUS_LENGTH = 500


class Notifier:
    """The link to systemd. It unsets its variables, so that no child speaks for the node."""

    def __init__(self) -> None:
        place = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        is_own = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + place[1:] if place.startswith("@") else place
        self._watchdog = int(microseconds) / 1e6 if is_own and microseconds.isdecimal() else 0
        self._has_failed = self._is_stopping = False

    def tell_stopping(self) -> None:
        self._is_stopping = True
        self._send("STOPPING=1", "STATUS=Stopping.")

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._has_failed:
                log.warning(
                    "systemd cannot be told how the node is: %s. Check NOTIFY_SOCKET.", error
                )
            self._has_failed = True

    async def keep_informed(self, health: Health, changes: Changes) -> None:
        """Send the state again and again, but only while the node's own tasks still run."""
        pause = min(self._watchdog / 4 or _STATUS_SECONDS, _STATUS_SECONDS)
        while self._address and not self._is_stopping:
            # Readiness is repeated, since a full queue drops a message.
            line = status_line(*health.condition(), health.verified)
            self._send("READY=1", f"STATUS={line}", *(["WATCHDOG=1"] if self._watchdog else []))
            await trio.sleep(pause)
            await changes.upcoming.wait()


def status_line(state: State, reason: str | None, version: int | None) -> str:
    """The state in one line. A line break from a peer would begin a message of its own."""
    has = f"version {version}" if version else "no version"
    line = f"{state.capitalize()}, with {has}. {reason or ''}"[:_STATUS_LENGTH]
    return "".join(c if c.isprintable() else " " for c in line).strip()
