import json
import time
from pathlib import Path

from checkpoints import files_of

HOOK = """
if [ -e hang ]; then sleep 600 & echo $! > pid; wait; fi
[ -e fail ] && exit 7
cp -r "$PULSENET_PATH" "loaded-$PULSENET_VERSION"
printf %s "$PULSENET_LABELS" > labels
echo "$PULSENET_STEP $PULSENET_HASH ${PULSENET_TICKET-unset}" > facts
"""


def until_stuck(shell, words):
    deadline = time.monotonic() + 30
    while words not in ((status := shell.json("peer", "status"))["reason"] or ""):
        assert time.monotonic() < deadline, status
    assert (status["state"], status["serving"]) == ("stuck", None)


def test_a_command_gets_each_version_and_is_tried_again_if_it_fails_or_hangs(shell, tmp_path):
    shell.start("trainer", "serve")
    shell.env["PULSENET_TICKET"] = shell.on("trainer", "invite").stdout
    shell.start("peer", "join", "--exec", HOOK, "--exec-timeout", "2s")
    label = '$(touch pwned)"; touch pwned'
    folder, published = shell.publish("--step", 5, "--label", f"note={label}")
    shell.on("trainer", "wait", "--min-peers", 1, "--timeout", 30)
    assert files_of(tmp_path / "loaded-1") == files_of(folder)
    assert json.loads((tmp_path / "labels").read_text()) == {"note": label}
    assert (tmp_path / "facts").read_text() == f"5 {published['hash']} unset\n"
    assert not (tmp_path / "pwned").exists()

    (tmp_path / "hang").touch()
    (tmp_path / "fail").touch()
    shell.publish()
    until_stuck(shell, "stopped after 2 s")
    (tmp_path / "hang").unlink()
    until_stuck(shell, "exited with status 7")
    assert "This node serves no version" in shell.json("peer", "status")["unready"]
    child = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")
    assert not (child.exists() and child.read_bytes())
    (tmp_path / "fail").unlink()
    shell.on("peer", "wait", "--version", 2, "--timeout", 60)
    assert shell.json("peer", "status")["serving"] == 2
