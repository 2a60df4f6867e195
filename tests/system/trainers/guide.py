"""The examples in docs/guide/trainers.md."""

import re
from pathlib import Path

import pulsenet

_PAGE = Path(__file__).parents[3] / "docs/guide/trainers.md"


def example(heading):
    section = _PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (code,) = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    return code


def run_example(heading, **names):
    names |= {"pulsenet": pulsenet, "Path": Path}
    exec(example(heading), names)
    return names
