"""The command that says what is wrong with this host."""

import textwrap

from pulsenet._errors import PulsenetError
from pulsenet._wording import listed
from pulsenet_cli.config.flags import with_settings
from pulsenet_cli.config.options import Json
from pulsenet_cli.config.settings import DOCTOR
from pulsenet_cli.config.sources import Chosen
from pulsenet_cli.output import terminal

_WIDTH = 80
_INDENT = " " * 22


@with_settings(DOCTOR)
def doctor(chosen: Chosen, as_json: Json = False) -> None:
    """Say what is wrong with this host, and the remedy. Exits 1 if a check fails.

    With no node running, give it the settings that the node will have.
    """
    from pulsenet_cli.commands.doctor.checks import examine

    checks, lines = [], []
    for name, (result, detail, remedy) in examine(chosen):
        checks.append({"name": name, "result": result, "detail": detail, "remedy": remedy})
        lines += _wrapped(f"{result:9}{name:13}", detail)
        lines += _wrapped(_INDENT, remedy or "")
    failed = {str(check["name"]) for check in checks if check["result"] == "failed"}
    terminal.result(as_json, {"ok": not failed, "checks": checks}, lines)
    if failed:
        raise PulsenetError(f"These checks failed: {listed(failed)}. Each comes with its remedy.")


def _wrapped(lead: str, text: str) -> list[str]:
    """Paths and flags stay whole, to be copied."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
