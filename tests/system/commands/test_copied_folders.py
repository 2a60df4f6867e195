"""A data folder that is copied, or shared with another host."""

import shutil
import socket

from pulsenet._os import host_lock
from pulsenet._os.control_socket import SOCKET, socket_address
from pulsenet._store import home


def test_a_copied_peer_counts_beside_the_first(shell):
    shell.start("trainer", "serve")
    shell.start("first", "join", "--role", "inference", shell.on("trainer", "invite").stdout)
    shutil.copytree(
        shell.folder / "first", shell.folder / "copy", ignore=shutil.ignore_patterns(SOCKET)
    )
    shell.start("copy", "join", "--role", "inference")
    assert "copied or moved from" in shell.log("copy")
    shell.publish()
    shell.on("trainer", "wait", "--fleet", 1, "--min-peers", 2, "--timeout", 30)
    assert [peer["name"] for peer in shell.json("trainer", "status")["peers"]] == ["copy", "first"]


def test_mocked_nfs_commands_name_the_host_that_has_the_folder(shell, monkeypatch):
    """This process is the other host. Its `flock` is not seen, and its socket takes no call."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-1")
    monkeypatch.setattr(host_lock, "boot_id", lambda: "another")
    data = shell.folder / "shared"
    with home.occupy(data, "data"), socket.socket(socket.AF_UNIX) as local:
        home.save_identity(data, home.trainer_identity(data))
        with socket_address(data) as address:
            local.bind(address)
        before = {path: path.stat().st_ino for path in data.rglob("*")}
        for command in ["serve", "--listen", "127.0.0.1:0"], ["status"], ["leave"]:
            refusal = shell.on("shared", *command, status=None)
            assert refusal.returncode and "host gpu-1" in refusal.stderr
        assert {path: path.stat().st_ino for path in data.rglob("*")} == before


def test_a_peer_with_a_new_ticket_and_a_new_address_keeps_its_id(shell):
    shell.start("trainer", "serve")
    ids = set()
    for name in "old", "new":
        ticket = shell.on("trainer", "invite", "--name", name).stdout
        shell.start("peer", "join", "--role", "inference", ticket)
        ids.add(home.stored_identity(shell.folder / "peer").peer_secret)
        shell.on("peer", "stop")
    assert len(ids) == 1
