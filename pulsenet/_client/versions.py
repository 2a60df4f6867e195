"""Read a version's folder under a lease, checking every byte."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint import output
from pulsenet._checkpoint.folder import Folder
from pulsenet._client.connection import BRIEF_STARTUP_SECONDS, STARTUP_SECONDS, Client
from pulsenet._client.waits import Deadline, persist
from pulsenet._errors import BadDataError, PulsenetError, UsageError
from pulsenet._format import control
from pulsenet._format.manifest import decode_manifest
from pulsenet._format.record import Record, check_version
from pulsenet._os import forks, lease

_TRIES = 3


class Held(NamedTuple):
    record: Record
    folder: Folder
    lease: int  # The folder stays as it is until this goes to `lease.release`.
    deltas: list[tuple[int, bytes]]  # For a taker: each file's descriptor, and its extents.
    fingerprints: dict[str, bytes]


def hold(
    client: Client,
    version: int | None,
    deadline: Deadline,
    patient: bool,
    damaged: str | None = None,
    taker: control.Taker | None = None,
) -> Held:
    """Lease a version's folder. Unless `patient`, wait only while the version is on its way."""
    version = None if version is None else check_version(version)

    def ask(connection: socket.socket) -> Held | str:
        request = control.Locate(version, deadline.left, patient, damaged, taker)
        located = client.ask(connection, request, control.Located, deadline.silence)
        folder = Folder(Path(located.path), decode_manifest(located.manifest))
        descriptor = forks.withhold(lambda: lease.hold(folder.path))
        if descriptor is None:
            return located.path
        deltas = [opened for each in located.deltas if (opened := _open(each))]
        return Held(located.record, folder, descriptor, deltas, located.fingerprints)

    for _ in range(_TRIES):
        startup = STARTUP_SECONDS if patient else BRIEF_STARTUP_SECONDS
        if isinstance(found := persist(client, deadline, ask, startup), Held):
            return found
        damaged = found
    raise PulsenetError(
        f"The node keeps its weights in {damaged}, which cannot be seen from here. "
        "Start the node with a --weights-dir, and mount that at the same path as the node has it."
    )


def _open(index: control.DeltaIndex) -> tuple[int, bytes] | None:
    with suppress(OSError):  # What it would have changed is then found wrong, and loaded.
        flags = os.O_RDONLY | os.O_NONBLOCK  # In case a pipe has taken its place.
        return forks.withhold(lambda: os.open(index.path, flags)), index.extents
    return None


def read_version(
    client: Client,
    version: int | None,
    timeout: float | None,
    patient: bool,
    read: Callable[[Held], None],
    taker: control.Taker | None = None,
) -> Record:
    """Call `read` on a held version. After a `BadDataError`, have it repaired and try again."""
    deadline, damaged = Deadline(timeout), None
    for _ in range(_TRIES):
        held = hold(client, version, deadline, patient, damaged, taker)
        try:
            read(held)
            return held.record
        except BadDataError:
            damaged = str(held.folder.path)
        finally:
            lease.release(held.lease)
            for descriptor, _ in held.deltas:
                forks.close(descriptor)
    raise PulsenetError(f"{damaged} is damaged again after each repair. Check the disk and memory.")


def export(client: Client, path: Path, version: int | None, timeout: float | None) -> Record:
    def write(held: Held) -> None:
        folder = held.folder
        if path.resolve().parent.is_relative_to(folder.path):
            raise UsageError(f"{path} is inside the node's own copy. Name a place outside it.")
        output.write_checkpoint(
            path,
            folder.manifest.layout,
            folder.manifest.state,
            folder.make,
            lambda done, total: client.show_progress(control.Progress("Exporting", done, total)),
        )

    output.check_vacant(path)
    return read_version(client, version, timeout, patient=timeout is not None, read=write)
