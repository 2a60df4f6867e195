"""An analysis for a terminal of 80 columns. The verdict comes last, where it stays in sight."""

import textwrap
from collections.abc import Iterator

from pulsenet._analysis.run import Analysis
from pulsenet_cli.commands.analyze.findings import conclusion, tables
from pulsenet_cli.output.tables import GAP, table

_COLUMNS = 80


def lines(analysis: Analysis, seconds: float) -> Iterator[str]:
    for title, headings, rows, _ in tables(analysis, seconds):
        cells = [[each.upper() for each in headings], *(row.cells for row in rows)]
        yield from (title, *(" " * GAP + line for line in table(cells, _widths, figures=True)), "")
    _, headline, advice = conclusion(analysis, seconds)
    for paragraph in headline, *advice:
        yield from textwrap.wrap(paragraph, _COLUMNS, break_on_hyphens=False)


def _widths(wanted: list[int]) -> list[int]:
    name, *figures = wanted
    return [min(name, _COLUMNS - sum(figures) - GAP * len(wanted)), *figures]
