"""The manual and the help name what the product has, and nothing else."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import pulsenet
from pulsenet._format import invitation, signing
from pulsenet._format.ticket import Ticket, encode_ticket
from pulsenet_cli.app import app
from pulsenet_cli.commands.examples import EXAMPLES
from pulsenet_daemon.settings import JOIN, SERVE, TICKET

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands
COMMON = {"--data-dir", "--config", "--json"}
FLAG = r"(?<![\w-])--[a-z][a-z-]*"


def page(name):
    return (ROOT / "docs/reference" / name).read_text()


def section(name, heading):
    return page(name).partition(f"# {heading}\n")[2].partition("\n## ")[0]


def rows(text):
    lines = (line for line in text.splitlines() if line.startswith("| `"))
    return [[cell.strip() for cell in line.replace(r"\|", "¦").split("|")[1:-1]] for line in lines]


def flags(command):
    names = (name for each in COMMANDS[command].params for name in each.opts)
    return {name for name in names if name.startswith("--")}


def test_every_command_is_listed_with_all_its_options():
    synopses = [row[0].strip("`") for row in rows(section("commands.md", "Commands"))]
    listed = {text.split()[0]: set(re.findall(FLAG, text)) for text in synopses}
    listed["doctor"] = set(re.findall(FLAG, section("commands.md", "Checking a host")))
    for command in "serve", "join":
        listed[command] = set(re.findall(FLAG, " ".join(settings_of(command))))
    assert {name: each - COMMON for name, each in listed.items()} == {
        name: flags(name) - COMMON for name in COMMANDS
    }


def settings_of(command):
    """Each as it is typed, with its default if that is a value."""
    return {
        typed.replace("`", "").replace("¦", "|"): default[1:-1] if is_value(default) else None
        for typed, who, default, _ in rows(section("settings.md", "All settings"))
        if who in (command, "both")
    }


def is_value(cell):
    return re.fullmatch(r"`[^`]*`", cell)


@pytest.mark.parametrize(("command", "settings"), [("serve", SERVE), ("join", JOIN)])
def test_every_setting_is_listed_with_its_value_and_default(command, settings):
    def typed(each):
        flag = "" if each is TICKET else f"--{each.key}"
        return f"{flag} {each.syntax.metavar or ''}".strip() + "..." * each.syntax.repeats

    assert settings_of(command) == {typed(each): each.default for each in settings}


def test_the_sample_file_starts_a_node(cli):
    Path("node.toml").write_text(re.search(r"```toml\n(.*?)```", page("settings.md"), re.S)[1])
    ticket = Ticket(invitation.invite(signing.new_secret(), "fleet"), ())
    Path("run.ticket").write_text(encode_ticket(ticket))
    assert cli("join", "--config", "node.toml").ticket == ticket


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_are_shown_and_can_be_typed(cli, command):
    shown = cli(command, "--help").out
    assert EXAMPLES[command]
    for example in EXAMPLES[command]:
        assert f"pulsenet {example}\n" in shown
        name, *arguments = shlex.split(example.partition(" > ")[0])
        assert COMMANDS[name].make_context(name, arguments).command is COMMANDS[command]


def test_no_page_gives_a_command_a_flag_that_it_lacks():
    pattern = rf"(?:pulsenet |`)({'|'.join(COMMANDS)}) ((?:\\\n|[^`#|;&\n])*)"
    uses = [
        (path.name, command, flag)
        for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md"))
        for command, rest in re.findall(pattern, path.read_text())
        for flag in re.findall(FLAG, f" {rest}".partition(" -- ")[0])
    ]
    assert len(uses) > 30
    assert [use for use in uses if use[2] not in flags(use[1]) | {"--help"}] == []


def spelled(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def test_the_python_page_has_every_public_name_and_argument():
    prose = re.sub(r"```.*?```", "", page("python.md"), flags=re.S).replace("'", '"')
    quoted = set(re.findall(r"`([^`\n]+)`", re.sub(r"\n(?!\n)", " ", prose)))
    names, calls = set(pulsenet.__all__), set()
    for name in pulsenet.__all__:
        kind = getattr(pulsenet, name)
        if dataclasses.is_dataclass(kind):
            names |= {field.name for field in dataclasses.fields(kind)}
        elif not issubclass(kind, Exception):
            methods = inspect.getmembers(kind, inspect.isfunction)
            calls |= {
                spelled(name, kind),
                *(spelled(*each) for each in methods if each[0][0] != "_"),
            }
    assert (names | calls) - quoted == set()
    headed = set(re.findall(r"^#+ `([a-z_]+\(.*\))`", prose, re.M))
    assert headed - calls == set()
