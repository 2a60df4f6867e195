"""Options that several commands share, and the parsing of their values."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pulsenet._errors import UsageError

DEFAULT_PORT = 7857

DataDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The node's folder.",
        show_default="PULSENET_DATA_DIR, or ~/.local/state/pulsenet",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Give up after this long.")]


def parse_place(option: str, text: str, example: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not (port.isascii() and port.isdecimal() and len(port) <= 5):
        raise UsageError(
            f"{option} takes HOST:PORT, such as {example}:{DEFAULT_PORT}, not {text[:300]!r}."
        )
    return host.strip("[]") or "0.0.0.0", int(port)


def parse_labels(texts: list[str]) -> dict[str, str]:
    labels = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise UsageError(f"--label takes KEY=VALUE, such as run=grpo-7, not {text[:80]!r}.")
        if key in labels:
            raise UsageError(f"The label {key[:80]!r} is given twice. Give it once.")
        labels[key] = value
    return labels
