"""What goes wrong in the demo. Each function causes a fault, and leaves the cure to pulsenet."""

import os
import signal

from display import Display
from hosts import Peer

DAMAGE_BYTES = 4096


def kill(peer: Peer, version: int, display: Display) -> None:
    peer.run("wait", "--version", version)
    peer.stop(signal.SIGKILL)
    display.event(f"{peer.name}'s node is killed with SIGKILL at version {version}.")


def restart(peer: Peer, version: int, display: Display) -> None:
    display.doing(f"Restarting {peer.name}'s node")
    peer.join()  # It remembers its ticket.
    peer.run("wait", "--version", version)
    display.event(f"{peer.name} is back, and has caught up to version {version}.", "green")


def corrupt(peer: Peer, version: int, display: Display) -> None:
    peer.run("wait", "--version", version)
    repairs = peer.status()["repairs"]
    file = peer.weights_file()
    file.chmod(0o600)
    with file.open("r+b") as weights:
        weights.seek(file.stat().st_size // 2)
        weights.write(os.urandom(DAMAGE_BYTES))
    display.event(f"{peer.name} has {DAMAGE_BYTES} bytes of its weights overwritten on disk.")

    def healed() -> bool:
        status = peer.status()
        return status["repairs"] > repairs and status["version"] == version and status["path"]

    display.doing(f"Waiting for {peer.name} to notice")
    peer.processes.wait_until(healed, f"{peer.name} to heal")
    display.event(f"{peer.name} has noticed, and has repaired version {version}.", "green")
