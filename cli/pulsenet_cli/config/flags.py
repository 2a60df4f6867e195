"""Give a Typer command the flags of its settings."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pulsenet_cli.config.sources import check_strays, choose
from pulsenet_daemon.settings import JOIN, KEYS, SERVE, TICKET
from pulsenet_daemon.settings.schema import Setting

Command = Callable[..., None]
_CONFIG = Option(
    metavar="FILE", help="The node's TOML file of settings.", show_default="PULSENET_CONFIG"
)


def with_settings(*wanted: Setting | str) -> Callable[[Command], Command]:
    """Give a command --config and these settings' flags. It gets the values as `chosen`."""
    settings = tuple(KEYS[each] if isinstance(each, str) else each for each in wanted)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(config: Path | None, **options: Any) -> None:
            flags = {each.key: options.pop(each.identifier) for each in settings}
            chosen = choose(settings, flags, config)
            if settings in (SERVE, JOIN):
                check_strays(command.__name__, settings, config)
            command(chosen, **options)

        own = inspect.signature(command).parameters.values()
        parameters = [
            *(each for each in own if each.name not in ("chosen", "data_dir")),
            *map(_flag, settings),
            _parameter("config", Annotated[Path | None, _CONFIG]),
        ]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def with_data_dir(command: Command) -> Command:
    """Give a command that takes `data_dir` that folder, found as the node itself finds it."""
    parameters = inspect.signature(command).parameters
    if "data_dir" not in parameters or "config" in parameters:
        return command
    run = wraps(command)(lambda chosen, **rest: command(data_dir=chosen["data-dir"].value, **rest))
    return with_settings("data-dir")(run)


def _flag(setting: Setting) -> inspect.Parameter:
    """A setting as Typer's parameter. It stays text, so that all three sources are parsed alike."""
    metavar, _, repeats = setting.syntax
    kind: Any = list[str] if repeats else str if metavar else bool
    about: dict[str, Any] = {
        "help": setting.help + " May be repeated." * repeats,
        "show_default": setting.default or setting.otherwise or False,
    }
    if metavar and metavar.islower():  # It lists the choices.
        about["autocompletion"] = lambda: metavar.split("|")
    name = f"--{setting.key}" if metavar else f"--{setting.key}/--no-{setting.key}"
    info = Argument(**about) if setting is TICKET else Option(name, metavar=metavar, **about)
    return _parameter(setting.identifier, Annotated[kind | None, info])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
