"""Where a node's data folder and its local socket are."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulsenet._format.hashing import digest
from pulsenet._os import files, host_lock
from pulsenet._os.config_file import configured_data_folder
from pulsenet._wording import listed

SOCKET = "node.sock"
SERVICES = Path("/etc/pulsenet")  # Where deploy/systemd/install.sh puts each node's settings.
_LONGEST_STOP_SECONDS, _POLL_SECONDS = 600, 0.05


def data_folder(given: str | os.PathLike[str] | None, config: str | None = None) -> Path:
    if given is None:
        given = os.environ.get("PULSENET_DATA_DIR") or configured_data_folder(config) or _default()
    return files.given_path(given).resolve()


def _default() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "pulsenet")


def absence(data_dir: Path) -> str:
    """The message that no node runs there, with the likeliest next step."""
    if is_starting(data_dir):
        return f"The node in {data_dir} is still starting. Its log says how far it is."
    if host := host_lock.other_host(data_dir):
        return (
            f"No node of this host is running in {data_dir}. A node on the host {host} has that "
            "folder, or had it when it died. Run this there, or start a node here with its own "
            "--data-dir."
        )
    services = [str(path) for path in SERVICES.glob("*.toml")]
    if services and data_dir == files.given_path(_default()).resolve():
        step = f"For a service, give its file as --config or PULSENET_CONFIG: {listed(services)}"
    elif has_had_node(data_dir):
        step = "The one that ran there has stopped, or is still starting. Its log says which."
    else:
        step = (
            "Start one with `pulsenet serve` or `pulsenet join`, "
            "or name a running one with --data-dir or --config."
        )
    return f"No node is running in {data_dir}. {step}"


def has_had_node(data_dir: Path) -> bool:
    return (data_dir / "store").is_dir()


def mark_starting(data_dir: Path) -> socket.socket:
    """A socket that tells clients to wait, until it is closed or its process ends."""
    return _mark(data_dir, "")


def mark_stopping(data_dir: Path) -> socket.socket:
    """The same, for whoever waits for the node to end."""
    return _mark(data_dir, "-stopping")


def is_starting(data_dir: Path) -> bool:
    return _is_marked(data_dir, "")


def await_stop(data_dir: Path) -> None:
    """Wait for a node that is stopping, which may have a whole model to write to disk."""
    deadline = time.monotonic() + _LONGEST_STOP_SECONDS
    while _is_marked(data_dir, "-stopping") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _mark(data_dir: Path, kind: str) -> socket.socket:
    """Its name is abstract, because a start that is refused must leave nothing on disk."""
    mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with suppress(OSError):  # Another node is starting there, and the folder's lock will decide.
        mark.bind(_mark_address(data_dir) + kind)
    return mark


def _is_marked(data_dir: Path, kind: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_mark_address(data_dir) + kind) == 0


def _mark_address(data_dir: Path) -> str:
    return f"\0pulsenet-{digest(os.fsencode(data_dir)).hex()}"


@contextmanager
def socket_address(data_dir: Path) -> Iterator[str]:
    """A short name for the socket, however deep the folder: an address ends at 108 bytes."""
    with files.opened(data_dir, os.O_PATH | os.O_DIRECTORY) as folder:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
