import shutil
import signal
import time

from checkpoints import files_of


def test_a_killed_trainer_goes_on_at_another_address_with_only_its_key_file(shell, tmp_path):
    serve = "serve", "--key-file", "channel.key", "--max-disk", "1GB"
    shell.start("trainer", *serve)
    shell.start("peer", "join", shell.on("trainer", "invite").stdout)
    first, _ = shell.publish("--step", 10)
    shell.publish("--step", 20)
    rolled = shell.json("trainer", "rollback", 1)
    assert (rolled["version"], rolled["step"], rolled["restores"]) == (3, 10, 1)
    shell.on("peer", "wait", "--version", 3, "--timeout", 30)
    assert shell.json("peer", "status")["trainer"] == "running"
    members, deadline = tmp_path / "channel.key.members", time.monotonic() + 30
    while not (members.exists() and b"/p2p/" in members.read_bytes()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    shell.stop("trainer", signal.SIGKILL)
    shutil.rmtree(tmp_path / "trainer")

    shell.start("trainer", *serve)
    assert "pulsenet recover" in shell.on("trainer", "publish", first, status=1).stderr
    recovered = shell.json("trainer", "recover")
    assert (recovered["restores"], recovered["hash"]) == (3, rolled["hash"])
    folder, published = shell.publish("--step", 30)
    assert published["version"] == recovered["version"] + 1 > 1000
    shell.on("peer", "wait", "--version", published["version"], "--timeout", 30)
    assert files_of(tmp_path / "peer/weights/current") == files_of(folder)
    log = shell.on("peer", "log").stdout
    assert "rollback of 1" in log and "recovery of 3" in log

    shell.stop("trainer")
    assert shell.json("peer", "status")["trainer"] == "stopped"
