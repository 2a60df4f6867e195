"""How a setting is declared: its kind of value, its help and its default."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, NamedTuple

Parser = Callable[[str, str], object]  # Takes what an error calls the option, and its text.


class Syntax(NamedTuple):
    metavar: str | None  # A switch has none.
    parse: Parser
    repeats: bool = False


@dataclass(frozen=True)
class Setting:
    syntax: Syntax
    help: str
    default: str | None = None  # As a user would type it.
    otherwise: str | None = None  # The default in words, where no text would give it.
    key: str = ""  # The name of its flag, and its key in a file.
    field: str | None = None  # The field of `Settings` that it fills.

    @property
    def identifier(self) -> str:
        return self.key.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"PULSENET_{self.identifier.upper()}"

    def default_value(self) -> object:
        if self.default is not None:
            return self.syntax.parse(self.key, self.default)
        return () if self.syntax.repeats else None if self.syntax.metavar else False


def setting(syntax: Syntax, help: str, required: bool = False, **more: str) -> Any:
    """A dataclass field that users can set. Unless a key is given, its name is the key."""
    declared = Setting(syntax, help, **more)
    default = MISSING if required else declared.default_value()
    return field(default=default, metadata={"setting": declared})


def settings_of(group: Any) -> list[Setting]:
    """The settings that a dataclass declares, in order."""
    return [
        replace(declared, key=declared.key or each.name.replace("_", "-"), field=each.name)
        for each in fields(group)
        if (declared := each.metadata.get("setting"))
    ]
