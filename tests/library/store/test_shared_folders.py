"""Two hosts on one folder. NFS is mocked: a host is a process with its own boot id and name,
whose `flock` is seen by nobody else, as a directory's is on NFS.
"""

import os
import signal
import subprocess
import sys
import time

import pytest

from pulsenet._errors import PulsenetError
from pulsenet._os import host_lock, lease
from pulsenet._os.control_socket import absence
from pulsenet._store import home

TOUCH_SECONDS, MISSED_TOUCHES = 0.02, 40
HOST = f"""
import fcntl, pathlib, socket, sys
from pulsenet._errors import PulsenetError
from pulsenet._os import host_lock
from pulsenet._store import home

fcntl.flock = lambda *_: None
socket.gethostname = host_lock.boot_id = lambda: sys.argv[1]
host_lock.TOUCH_SECONDS, host_lock.MISSED_TOUCHES = {TOUCH_SECONDS}, {MISSED_TOUCHES}
print(flush=True), input()
try:
    with home.occupy(pathlib.Path(sys.argv[2]), "data"):
        print("has it", flush=True), input()
except PulsenetError as error:
    print(error)
"""


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """Start hosts that take the folder at one moment. Each has what it `said`."""
    monkeypatch.setattr(host_lock, "TOUCH_SECONDS", TOUCH_SECONDS)
    monkeypatch.setattr(host_lock, "MISSED_TOUCHES", MISSED_TOUCHES)
    started, pipes = [], dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def start(*names):
        commands = ([sys.executable, "-c", HOST, name, tmp_path] for name in names)
        new = [subprocess.Popen(command, text=True, **pipes) for command in commands]
        started.extend(new)
        for host in new:
            host.stdout.readline()
        for host in new:
            print(file=host.stdin, flush=True)
        for host in new:
            host.said = host.stdout.readline().strip()
        return new

    yield start
    for host in started:
        host.kill()
        host.communicate()


def everything(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*")}


def test_mocked_nfs_a_second_host_is_refused_and_told_of_the_first(hosts, tmp_path):
    (first,) = hosts("gpu-1")
    before = everything(tmp_path)
    refused = pytest.raises(PulsenetError, match=r"host gpu-1 .*its own --data-dir")
    with refused, home.occupy(tmp_path, "data"):
        pass
    with pytest.raises(PulsenetError, match=r"host gpu-1 .*its own --weights-dir"):
        home.check_weights_folder(tmp_path, tmp_path.parent / "own")
    assert everything(tmp_path) == before
    first.communicate("\n")
    assert (first.returncode, everything(tmp_path)) == (0, {})


def test_mocked_nfs_of_hosts_that_start_at_once_one_follows_a_dead_host(hosts):
    (dead,) = hosts("gpu-0")
    dead.kill()
    said = [host.said for host in hosts("gpu-1", "gpu-2", "gpu-3")]
    assert said.count("has it") == 1
    winner = f"host gpu-{said.index('has it') + 1} "
    assert sum(winner in each for each in said) == 2


def test_mocked_nfs_a_frozen_host_that_lost_the_folder_exits_and_leaves_it_alone(hosts, tmp_path):
    (frozen,) = hosts("gpu-1")
    frozen.send_signal(signal.SIGSTOP)
    with home.occupy(tmp_path, "data"):
        pass
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(30) == 1
    assert "Another host has taken" in frozen.stderr.read()
    assert everything(tmp_path) == {}


def test_a_node_that_was_killed_on_this_host_is_not_waited_for(tmp_path, monkeypatch):
    with home.occupy(tmp_path, "data"):
        (mark,) = (tmp_path / host_lock.LOCK).iterdir()
    mark.parent.mkdir()
    mark.touch()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    home.check_free(tmp_path, "data")
    with home.occupy(tmp_path, "data"):
        pass


def test_the_releases_flock_and_this_lock_exclude_each_other(tmp_path):
    with home.occupy(tmp_path, "data"):
        assert lease.claim(tmp_path) is None
    claim = lease.claim(tmp_path)
    with pytest.raises(PulsenetError, match="already running"), home.occupy(tmp_path, "data"):
        pass
    os.close(claim)


def test_the_mark_that_a_power_cut_left_is_not_called_another_hosts(tmp_path, monkeypatch):
    with home.occupy(tmp_path, "data"):
        monkeypatch.setattr(host_lock, "boot_id", lambda: "the next boot")
        assert absence(tmp_path).startswith("No node is running")
