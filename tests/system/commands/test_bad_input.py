"""Each mistake gets one clear message and the right exit status, and changes nothing."""

import os

import pytest

from checkpoints import write_safetensors
from system.commands.shell import LOOPBACK

SHARD = "model-00002-of-00002.safetensors"


def refusal(shell, node, *arguments, status=1):
    done = shell.on(node, *arguments, status=status)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    return done.stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: os.truncate(folder / SHARD, 5000), "is truncated"),
        (lambda folder: (folder / SHARD).write_bytes(b"\2" + bytes(7) + b"{]"), "malformed"),
        (lambda folder: [write_safetensors(p, {}) for p in folder.glob("model*")], "no tensors"),
        (lambda folder: (folder / SHARD).unlink(), f"lacks the shard {SHARD}"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "has no .safetensors file"),
    ],
)
def test_a_bad_checkpoint_is_not_published(pair, spoil, message):
    spoil(folder := pair.training.step())
    assert message in refusal(pair, "trainer", "publish", folder)
    assert pair.json("trainer", "status")["head"] is None


def test_a_mistyped_ticket_leaves_no_folder(pair):
    typo = pair.ticket[:50] + ("a" if pair.ticket[50] != "a" else "b") + pair.ticket[51:]
    assert "mistyped" in refusal(pair, "new", "join", *LOOPBACK, typo, status=2)
    assert "needs a ticket" in refusal(pair, "new", "join", *LOOPBACK, status=2)
    assert not (pair.folder / "new").exists()


def test_a_port_in_use_leaves_no_folder(pair):
    port = pair.json("trainer", "status")["addresses"][0].split("/")[4]
    assert "in use" in refusal(pair, "new", "serve", "--listen", f"127.0.0.1:{port}")
    assert not (pair.folder / "new").exists()


def test_a_link_of_the_users_own_is_not_replaced(shell):
    (shell.folder / "mine").mkdir()
    (link := shell.folder / "mine/current").symlink_to("../model")
    assert "in the way" in refusal(shell, "new", "serve", *LOOPBACK, "--weights-dir", "mine")
    assert link.is_symlink()


def test_a_second_node_on_one_folder_leaves_the_first_running(pair):
    assert "already running" in refusal(pair, "trainer", "serve", *LOOPBACK)
    weights = "--weights-dir", "trainer/weights"
    assert "--weights-dir" in refusal(pair, "new", "serve", *LOOPBACK, *weights)
    assert pair.json("trainer", "status")["role"] == "trainer"


@pytest.mark.parametrize(
    ("node", "arguments", "status", "message"),
    [
        ("nowhere", ["status"], 3, "No node is running"),
        ("nowhere", ["wait", "--timeout", 0.1], 3, "No node is running"),
        ("peer", ["wait", "--timeout", 0.1], 4, "No version is known yet"),
        ("peer", ["wait", "--fleet", 90], 2, "at most 1"),
        ("peer", ["wait", "--timeout", "nan"], 2, "number of seconds"),
        ("peer", ["wait", "--version", 0], 2, "whole number from 1"),
        ("trainer", ["publish", ""], 2, "An argument is empty"),
        ("", ["status"], 2, "An argument is empty"),
        ("new", ["join", *LOOPBACK, "peer.log"], 2, "use --ticket-file"),
        ("peer", ["invite"], 1, "Only the trainer"),
        ("trainer", ["invite", "--name", "trainer"], 2, "Choose another name"),
        ("peer", ["export", "out"], 1, "has no version"),
        ("trainer", ["publish", ".", "--label", "oops"], 2, "KEY=VALUE"),
        ("new", ["serve", "--listen", "7857"], 2, "HOST:PORT"),
        ("new", ["serve", *LOOPBACK, "--peer", "127.0.0.1:1"], 2, "not a peer's address"),
        ("new", ["serve", *LOOPBACK, "--advertise", "0.0.0.0:1"], 2, "public IP or name"),
        ("new", ["serve", *LOOPBACK, "--max-upload", "200"], 2, "such as 200Mbit"),
        ("new", ["serve", *LOOPBACK, "--base", "absent"], 1, "absent does not exist"),
        ("new", ["serve", *LOOPBACK, "--max-disk", "60"], 2, "Give a unit"),
        ("new", ["serve", *LOOPBACK, "--key-file", "peer.log"], 1, "is not a key file"),
        ("new", ["serve", *LOOPBACK, "--key-file", "absent/key"], 2, "cannot be made"),
        ("peer", ["recover"], 1, "Only the trainer can recover"),
        ("peer", ["rollback", 1], 1, "Only the trainer can roll back"),
        ("trainer", ["rollback", 1], 1, "Nothing is published yet"),
        ("trainer", ["invite", "--expires", "30"], 2, "such as 30d"),
        ("trainer", ["revoke", "nobody"], 1, "No invitation is named"),
    ],
)
def test_a_mistake_is_named(pair, node, arguments, status, message):
    assert message in refusal(pair, node, *arguments, status=status)
