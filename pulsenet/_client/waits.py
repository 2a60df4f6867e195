"""Requests that wait: they outlast a node that is still starting, or that restarts."""

import math
import socket
import time
from collections.abc import Callable
from numbers import Integral, Real
from typing import TypeVar

from pulsenet._client.connection import STARTUP_SECONDS, Client
from pulsenet._errors import NoNodeError, UsageError
from pulsenet._format import control
from pulsenet._format.record import check_version

T = TypeVar("T")

_GRACE_SECONDS = 5  # For a node to say in its own words why the time ran out.
_LONGEST_SECONDS = 1e9  # Sockets take no more.


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"A timeout is a number of seconds, 0 or more, not {timeout}.")
        unlimited = timeout is None or timeout > _LONGEST_SECONDS
        self._end = math.inf if unlimited else time.monotonic() + (timeout or 0)

    @property
    def left(self) -> float | None:
        return None if self._end == math.inf else max(self._end - time.monotonic(), 0)

    @property
    def silence(self) -> float | None:
        return None if (left := self.left) is None else left + _GRACE_SECONDS


def persist(
    client: Client,
    deadline: Deadline,
    ask: Callable[[socket.socket], T],
    startup: float = STARTUP_SECONDS,
) -> T:
    while True:
        with client.connect(startup if (left := deadline.left) is None else left) as connection:
            try:
                return ask(connection)
            except NoNodeError:
                if deadline.left == 0:
                    raise


def wait(
    client: Client,
    version: int | None,
    timeout: float | None,
    fleet: float | None = None,
    min_peers: int | None = None,
    ready: bool = False,
) -> int:
    version = None if version is None else check_version(version)
    if fleet is not None and not (isinstance(fleet, Real) and 0 < fleet <= 1):
        raise UsageError(f"The fleet's share is above 0 and at most 1, such as 0.9, not {fleet!r}.")
    if min_peers is not None and not (isinstance(min_peers, Integral) and 0 <= min_peers < 2**31):
        raise UsageError(f"The number of peers is a whole number, 0 or more, not {min_peers!r}.")
    deadline = Deadline(timeout)

    def ask(connection: socket.socket) -> int:
        share = None if fleet is None else float(fleet)
        request = control.Wait(version, share, min_peers and int(min_peers), ready, deadline.left)
        return client.ask(connection, request, control.Reached, deadline.silence).version

    return persist(client, deadline, ask)
