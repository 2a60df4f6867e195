"""A node under a service manager, and the commands that end its part."""

import json
import os
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import trio

from checkpoints import files_of
from pulsenet._os import lease
from pulsenet_daemon.status.systemd import Notifier
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.trainer import keyfile
from system.commands.shell import PATIENCE_SECONDS


@contextmanager
def manager(name):
    """What stands where systemd would."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(name.replace("@", "\0"))
        yield receiver


def unread(receiver):
    messages = []
    while True:
        try:
            messages.append(receiver.recv(4096, socket.MSG_DONTWAIT).decode().split("\n"))
        except BlockingIOError:
            return messages


@pytest.mark.parametrize("is_own", [True, False])
async def test_the_watchdog_is_fed_only_while_the_node_stirs(monkeypatch, autojump_clock, is_own):
    name = f"@pulsenet-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + (not is_own)))
    reason = "A peer\nMAINPID=1"
    node = SimpleNamespace(changes=Changes(), verified=7, condition=lambda: ("stuck", reason))
    message = [
        "READY=1",
        "STATUS=Stuck, with version 7. A peer MAINPID=1",
        *["WATCHDOG=1"] * is_own,
    ]
    with manager(name) as receiver:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Notifier().keep_informed, node, node.changes)
            for _ in range(2):
                await trio.sleep(100)
                assert unread(receiver) == [message]
                node.changes.notify()
            nursery.cancel_scope.cancel()


def test_a_peer_is_run_examined_and_taken_to_another_channel(shell):
    shell.start("trainer", "serve")
    shell.publish()
    folder, _ = shell.publish()
    (shell.folder / "ticket").write_text(shell.json("trainer", "invite")["ticket"])
    settings = 'ticket-file = "ticket"\nweights-dir = "shared"\nexec = "env > environment"'
    (shell.folder / "peer.toml").write_text(settings)
    name = f"@pulsenet-test-{os.getpid()}"
    with manager(name) as receiver:
        shell.env |= {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "8000000"}
        shell.start("peer", "join", "--config", "peer.toml")
        del shell.env["NOTIFY_SOCKET"], shell.env["WATCHDOG_USEC"]
        receiver.settimeout(PATIENCE_SECONDS)
        current = b"READY=1\nSTATUS=Current, with version 2.\nWATCHDOG=1"
        assert any(receiver.recv(4096) == current for _ in range(40))
        receiver.settimeout(None)
        inherited = (shell.folder / "environment").read_text()
        assert "PULSENET_PATH" in inherited
        assert "NOTIFY_SOCKET" not in inherited and "WATCHDOG" not in inherited
        results = {each["name"]: each["result"] for each in shell.json("peer", "doctor")["checks"]}
        assert set(results.values()) == {"ok"}, results

        # It leaves, but what is the user's stays, and so does what is held.
        shared = shell.folder / "shared"
        for own in shared / "notes.txt", shell.folder / "peer/store/notes.txt":
            own.write_text("mine")
        unread(receiver)
        with lease.holding(held := (shared / "current").resolve()):
            done = shell.on("peer", "leave", "--purge", "--json", status=1)
        assert shell.nodes.pop("peer").wait(PATIENCE_SECONDS) == 0
        assert unread(receiver)[-1][0] == "STOPPING=1"
    assert json.loads(done.stdout)["held"] == [str(held)]
    assert f"pid {os.getpid()}" in done.stderr
    assert files_of(held) == files_of(folder)
    assert files_of(shell.folder / "peer") == {"store/notes.txt": b"mine"}

    # A trainer that leaves keeps its key, and its folder then serves a new channel.
    channel = shell.json("trainer", "status")["channel"]
    key_file = shell.folder / shell.json("trainer", "leave")["key_file"]
    assert shell.nodes.pop("trainer").wait(PATIENCE_SECONDS) == 0
    kept = keyfile.trainer_identity(shell.folder / "new", key_file)
    assert kept.ticket.credential.channel.hex() == channel
    assert keyfile.read_members(key_file).highest == 2
    assert files_of(shell.folder / "trainer/weights/current") == files_of(folder)
    shell.start("trainer", "serve")
    folder, published = shell.publish()
    assert published["version"] == 1
    assert files_of(shell.folder / "trainer/weights/current") == files_of(folder)

    shell.on("peer", "leave", "--purge", "--weights-dir", "shared")
    assert files_of(shared) == {"notes.txt": b"mine"}


def test_stop_returns_once_the_node_has_exited_even_while_it_compiles(shell):
    # Stands in for a compile, and never ends.
    (shell.folder / "sitecustomize.py").write_text(
        "import threading, pulsenet._codec as codec\ncodec.warm = threading.Event().wait"
    )
    shell.env["PYTHONPATH"] = f"{shell.folder}:{shell.env.get('PYTHONPATH', '')}"
    shell.start("trainer", "serve")
    shell.on("trainer", "stop")
    assert shell.nodes["trainer"].poll() == 0
    assert shell.log("trainer").endswith("Stopped.\n")


def test_leave_touches_nothing_in_a_folder_that_is_no_nodes(shell):
    mine = {"identity": b"my ssh key", "contacts": b"my friends"}
    for name, data in mine.items():
        (shell.folder / name).write_bytes(data)
    assert "holds no node" in shell.on(".", "leave", "--purge", status=3).stderr
    assert files_of(shell.folder) == mine
