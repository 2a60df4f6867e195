"""An analysis for a terminal of 80 columns. The verdict comes last, where it stays in sight."""

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len

from pulsenet._analysis.run import Analysis
from pulsenet._format.control import printable
from pulsenet_cli.commands.analyze.findings import Table, tables, verdict

_COLUMNS = 80
_GAP, _CUT = "  ", "..."


def lines(analysis: Analysis, seconds: float) -> Iterator[str]:
    for table in tables(analysis, seconds):
        yield from (table.title, *_aligned(table), "")
    _, headline, advice = verdict(analysis, seconds)
    for paragraph in headline, *advice:
        yield from textwrap.wrap(paragraph, _COLUMNS, break_on_hyphens=False)


def _aligned(table: Table) -> Iterator[str]:
    rows = [[each.upper() for each in table.headings], *(row.cells for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    room = _COLUMNS - sum(widths) - len(_GAP) * (len(widths) + 1)
    names = [_ending(printable(row[0]), room) for row in rows]
    widest = max(map(cell_len, names))
    for name, (_, *figures) in zip(names, rows, strict=True):
        padded = name + " " * (widest - cell_len(name))
        yield _GAP + _GAP.join([padded, *map(str.rjust, figures, widths)])


def _ending(name: str, room: int) -> str:
    """Names differ most at their ends."""
    if cell_len(name) <= room:
        return name
    name = name[-room:]
    while cell_len(_CUT + name) > room:
        name = name[1:]
    return _CUT + name
