"""What a new user types first, and whether the answer leads on."""

from pathlib import Path

import pytest

from pulsenet._errors import PulsenetError
from pulsenet._os import control_socket
from pulsenet_cli.commands import versions


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("--data-dir x status", "options go after the name of a command"),
        ("hold ls -l", "put `--` before the command to run"),
        ("logs", "Did you mean 'log'?"),
        ("stats", "Did you mean 'status'?"),
        ("join --http 9857", "such as 127.0.0.1:9857"),
    ],
)
def test_a_habit_from_another_tool_is_answered(cli, typed, answer):
    assert answer in cli(*typed.split(), status=2).err


def test_the_list_of_commands_cuts_no_summary_short(cli):
    assert "..." not in cli("--help", COLUMNS="80").out.partition("Commands:")[2]


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_a_missing_node_is_told_from_a_service_and_from_one_that_stopped(cli, monkeypatch, command):
    def said(*arguments):
        listen = ("--listen", "127.0.0.1:0") if command == "doctor" else ()
        done = cli(command, *arguments, *listen, status=0 if listen else 3)
        return " ".join((done.out + done.err).split())

    monkeypatch.setattr(control_socket, "SERVICES", services := Path("etc"))
    assert "Start one with" in said()
    services.mkdir()
    (services / "run7.toml").touch()
    assert "--config or PULSENET_CONFIG: etc/run7.toml" in said()
    assert "Start one with" in said("--data-dir", "elsewhere")
    Path("old/store").mkdir(parents=True)
    assert "has stopped" in said("--data-dir", "old")


def test_publish_casts_as_the_nodes_file_says(cli, monkeypatch):
    def publish_folder(client, folder, step, labels, dtype, *_):
        raise PulsenetError(f"As {dtype}.")

    monkeypatch.setattr(versions, "publish_folder", publish_folder)
    Path("node.toml").write_text('dtype = "bf16"')
    publish = "publish", "step-1", "--config", "node.toml"
    assert "As BF16." in cli(*publish, status=1).err
    assert "As F16." in cli(*publish, "--dtype", "fp16", status=1).err
    assert "As None." in cli(*publish[:2], status=1).err
