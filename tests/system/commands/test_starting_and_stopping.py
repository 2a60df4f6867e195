"""Commands that meet a node as it comes or goes."""

import signal
import subprocess
import time

from pulsenet._os.control_socket import is_starting
from system.commands.shell import LOOPBACK, PATIENCE_SECONDS, PULSENET


def test_a_publish_waits_for_a_slow_start_and_a_stop_for_a_slow_peer(shell):
    def run_until(words, *arguments):
        """Run a command, and let the frozen node go on once the command has said so."""
        command = [PULSENET, *arguments, "--data-dir", data]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=shell.env) as run:
            assert words in run.stderr.readline()
            frozen.send_signal(signal.SIGCONT)
            assert run.wait(PATIENCE_SECONDS) == 0

    data, deadline = shell.folder.resolve() / "trainer", time.monotonic() + PATIENCE_SECONDS
    serve = PULSENET, "serve", "--data-dir", data, *LOOPBACK
    frozen = shell.nodes["trainer"] = subprocess.Popen(serve, env=shell.env)
    while not is_starting(data):
        assert time.monotonic() < deadline and not (data / "node.sock").exists()
        time.sleep(0.01)
    frozen.send_signal(signal.SIGSTOP)
    run_until("Waiting for the node", "publish", shell.training.step())

    shell.start("peer", "join", shell.on("trainer", "invite").stdout)
    shell.on("trainer", "wait", "--fleet", 1)
    assert not is_starting(data)
    (frozen := shell.nodes["peer"]).send_signal(signal.SIGSTOP)
    shell.publish()
    run_until("yet to fetch version 2: peer", "stop")
    assert shell.json("peer", "status")["version"] == 2
