"""Give a Typer command the flags of its settings."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pulsenet_cli.config.settings import DATA_DIR, JOIN, SERVE, Setting
from pulsenet_cli.config.sources import _check_strays, _identifier, choose

Command = Callable[..., None]
_ConfigFile = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="The node's TOML file of settings.", show_default="PULSENET_CONFIG"
    ),
]


def with_settings(settings: Sequence[Setting]) -> Callable[[Command], Command]:
    """Give a command the settings' flags. It gets what is chosen as its first argument."""

    def decorate(command: Command) -> Command:
        def run(config: Path | None, **options: Any) -> None:
            flags = {each.key: options.pop(_identifier(each)) for each in settings}
            chosen = choose(settings, flags, config)
            if settings in (SERVE, JOIN):
                _check_strays(command.__name__, settings, config)
            command(chosen, **options)

        own = list(inspect.signature(command).parameters.values())[1:]
        return _declared(run, command, [*map(_flag, settings), *own])

    return decorate


def with_config(command: Command) -> Command:
    """Let a command that takes --data-dir find that folder as the node itself does."""
    parameters = inspect.signature(command).parameters
    if "data_dir" not in parameters or "config" in parameters:
        return command

    def run(config: Path | None, data_dir: Path | None, **options: Any) -> None:
        chosen = choose([DATA_DIR], {DATA_DIR.key: data_dir and str(data_dir)}, config)
        command(data_dir=chosen[DATA_DIR.key].value, **options)

    return _declared(run, command, list(parameters.values()))


def _flag(setting: Setting) -> inspect.Parameter:
    """Typer only collects the text, so that all three sources are parsed alike."""
    kind: Any = list[str] if setting.repeats else str if setting.metavar else bool
    about: dict[str, Any] = {
        "help": setting.help + " May be repeated." * setting.repeats,
        "show_default": setting.default or setting.otherwise or False,
    }
    if setting.metavar and setting.metavar.islower():  # It lists the choices.
        choices = setting.metavar.split("|")
        about["autocompletion"] = lambda: choices
    name = f"--{setting.key}" if setting.metavar else f"--{setting.key}/--no-{setting.key}"
    info = (
        Argument(**about) if setting.is_argument else Option(name, metavar=setting.metavar, **about)
    )
    return _parameter(_identifier(setting), Annotated[kind | None, info])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _declared(run: Command, command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Make `run` look to Typer like `command`, with these parameters and --config."""
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    parameters.append(_parameter("config", _ConfigFile))
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run
