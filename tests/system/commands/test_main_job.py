"""The commands, between real processes over libp2p."""

import json
import signal
import stat
import subprocess
import sys
from pathlib import Path

from checkpoints import files_of, flip_byte, write_safetensors
from system.commands.shell import PULSENET

STATUS_KEYS = {
    *("role", "state", "reason", "head", "version", "step", "hash", "path", "serving"),
    *("addresses", "peers", "bytes_sent", "bytes_received", "repairs"),
}
PEER_KEYS = {"id", "name", "role", "state", "reason", "version", "serving", "last_seen"}
PATCH_KEYS = {"hash", "changed", "total", "dense_bytes", "patch_bytes", "seconds", "exact"}


def test_a_published_checkpoint_arrives_byte_for_byte(pair):
    pair.publish()
    folder, published = pair.publish("--step", 7, "--label", "run=a=b")
    assert published.keys() >= PATCH_KEYS | {"version", "step"}
    assert 0 < published["changed"] < published["total"] / 50
    pair.on("trainer", "wait", "--fleet", 1, "--timeout", 60)

    status = pair.json("peer", "status")
    assert status.keys() >= STATUS_KEYS and status["peers"][0].keys() >= PEER_KEYS
    assert (status["state"], status["step"], status["hash"]) == ("current", 7, published["hash"])
    assert files_of(pair.folder / "peer/weights/current") == files_of(folder)
    entry = pair.json("peer", "log")["versions"][-1]
    assert (entry["labels"], entry["patch_bytes"]) == ({"run": "a=b"}, published["patch_bytes"])


def test_what_is_left_out_is_named(pair):
    folder = pair.training.step()
    wanted = files_of(folder)
    left_out = "credentials.json", "hf_token.txt", "optimizer.pt", "ticket.txt"
    for name in left_out:
        (folder / name).write_bytes(b"private")
    assert ", ".join(left_out) in pair.on("trainer", "publish", folder).stderr
    assert files_of(pair.folder / "trainer/weights/current") == wanted


def test_files_that_come_and_go_are_named(pair):
    pair.publish()
    folder = pair.training.step()
    (folder / "config.json").rename(folder / "added_tokens.json")
    assert pair.on("trainer", "publish", folder).stderr.splitlines() == [
        "Peers get these files with the weights: added_tokens.json.",
        "Peers no longer have these files: config.json.",
    ]
    assert pair.on("trainer", "publish", folder).stderr == ""


def test_more_shards_than_one_message_can_carry_are_published(pair, tmp_path):
    for number in range(1, 451):
        name = f"model-{number:05}-of-00450.safetensors"
        write_safetensors(tmp_path / name, {f"t{number}": ("U8", [1], bytes([number % 256]))})
    pair.on("peer", "wait", "--version", pair.json("trainer", "publish", tmp_path)["version"])
    assert files_of(pair.folder / "peer/weights/current") == files_of(tmp_path)


def test_export_writes_the_current_version_or_an_older_one(pair, tmp_path):
    (older, first), (newer, second) = pair.publish(), pair.publish()
    pair.on("peer", "wait", "--version", second["version"])
    pair.on("peer", "export", tmp_path / "newer")
    pair.on("peer", "export", tmp_path / "older", "--version", first["version"])
    assert files_of(tmp_path / "newer") == files_of(newer)
    assert files_of(tmp_path / "older") == files_of(older)
    assert "already exists" in pair.on("peer", "export", tmp_path / "older", status=1).stderr


def test_a_held_version_outlives_later_ones(pair, tmp_path):
    folder, _ = pair.publish()
    later = "; ".join(f"$0 publish {pair.training.step()} --data-dir trainer" for _ in range(3))
    script = f'{later}; cp -r "$PULSENET_PATH" {tmp_path}/held; exit 42'
    pair.on("trainer", "hold", "--", "sh", "-ec", script, PULSENET, status=42)
    assert files_of(tmp_path / "held") == files_of(folder)


def test_corrupt_weights_are_never_exported(pair, tmp_path):
    folder, published = pair.publish()
    pair.on("peer", "wait", "--version", published["version"])
    before = pair.json("peer", "status")
    flip_byte(next(Path(before["path"]).glob("*.safetensors")))
    pair.on("peer", "export", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(folder)
    assert pair.json("peer", "status")["repairs"] == before["repairs"] + 1


def test_verify_exits_1_while_damage_remains(pair):
    pair.on("peer", "wait", "--version", pair.publish()[1]["version"])
    pair.on("peer", "verify")

    def verify_damaged(pattern, *options):
        for _ in range(3):  # The scrub may get there first.
            flip_byte(max((pair.folder / "peer/store").glob(pattern)))
            done = pair.on("peer", "verify", *options, status=None)
            if "All is sound" not in done.stdout:
                break
        return done.returncode, done.stdout.partition(" of version")[0]

    assert verify_damaged("records/*/*") == (1, "Damaged: the record")
    assert verify_damaged("anchors/*", "--repair") == (0, "Repaired: the anchor")
    pair.on("peer", "verify")


def test_a_stray_file_whose_name_is_not_utf8_is_only_damage(pair):
    pair.publish()
    (pair.folder / "trainer/weights/current/caf\udce9.txt").touch()
    pair.on("trainer", "verify", "--repair")
    assert len(files_of(pair.json("trainer", "status")["path"])) == 3


def test_a_label_cannot_drive_the_terminal(pair):
    pair.publish("--label", "note=\x1b[2J[red]x\nforged")
    assert pair.on("trainer", "log", "--last", 1).stdout.endswith("note=\\x1b[2J[red]x\\nforged\n")


def test_secrets_and_the_socket_are_closed_to_other_users(pair):
    modes = [(pair.folder / "trainer" / name).stat().st_mode for name in ("identity", "node.sock")]
    assert list(map(stat.S_IMODE, modes)) == [0o600, 0o660]


def test_nodes_stop_cleanly_survive_a_kill_and_serve_each_other(shell):
    deep = "peer/" + "deep-folder/" * 12 + "node"
    shell.start("trainer", "serve")
    shell.env["PULSENET_TICKET"] = shell.on("trainer", "invite").stdout
    shell.start(deep, "join", "--weights-dir", "elsewhere")
    ticket = shell.env.pop("PULSENET_TICKET")
    shell.publish()
    shell.on(deep, "wait", "--version", 1)
    shell.stop(deep, signal.SIGKILL)
    shell.publish()
    folder, _ = shell.publish()
    shell.start(deep, "join", "--weights-dir", "elsewhere")
    assert shell.json(deep, "wait") == {"version": 3}
    assert files_of(shell.folder / "elsewhere/current") == files_of(folder)

    assert shell.stop("trainer", signal.SIGINT) == 0
    (shell.folder / "ticket.txt").write_text(f"{ticket}\r\n", encoding="utf-16")
    address = shell.json(deep, "status")["addresses"][0]
    shell.start("late", "join", "--ticket-file", "ticket.txt", "--peer", address)
    shell.on("late", "wait", "--version", 3)
    assert files_of(shell.folder / "late/weights/current") == files_of(folder)
    assert shell.stop("late") == 0
    shell.on("late", "status", status=3)


def test_diff_and_apply_need_no_node(shell):
    old, new = shell.training.step(), shell.training.step()
    made = json.loads(shell.run("diff", old, new, "-o", "patch", "--json").stdout)
    assert made.keys() >= PATCH_KEYS
    assert made["patch_bytes"] == (shell.folder / "patch").stat().st_size
    applied = json.loads(shell.run("apply", old, "patch", "-o", "out", "--json").stdout)
    assert (applied["hash"], files_of(shell.folder / "out")) == (made["hash"], files_of(new))
    wrong = shell.run("apply", shell.training.step(), "patch", "-o", "never", status=1)
    assert "wrong base" in wrong.stderr and not (shell.folder / "never").exists()


def test_clients_load_nothing_heavy():
    script = "import sys, pulsenet_cli.app; from pulsenet import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "pulsenet" in loaded
    assert not loaded & {"libp2p", "numba", "numpy", "rich", "torch", "trio"}
