"""Options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from pulsenet._errors import UsageError
from pulsenet_daemon.settings.values import parse_seconds, parse_share

DataDir = Path | None  # `flags.with_data_dir` declares its flag.
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Timeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        parser=partial(parse_seconds, "--timeout"),
        help="Give up after this long, such as 60 or 5m.",
    ),
]
Fleet = Annotated[
    float | None,
    Option(
        metavar="FRACTION",
        parser=partial(parse_share, "--fleet"),
        help="Wait for this share of inference peers, such as 0.9 or 90%.",
    ),
]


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
