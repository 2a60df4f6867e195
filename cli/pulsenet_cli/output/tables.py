"""Rows as aligned lines.

rich's `Table` takes over half a millisecond a row, too long for a large fleet or a long log.
"""

from collections.abc import Callable, Iterable, Sequence

from pulsenet._format.control import printable

GAP = 2  # Columns between two cells.


def table(
    rows: Iterable[Sequence[object]],
    fit: Callable[[list[int]], list[int]] = list,
    figures: bool = False,
) -> list[str]:
    """The rows' lines. `fit` may narrow the columns, or drop the last ones.

    With `figures`, all columns but the first are aligned to the right.
    """
    from rich.cells import cell_len, set_cell_size

    def fitted(column: int, text: str, width: int) -> str:
        if (spare := width - cell_len(text)) >= 0:
            return " " * spare + text if figures and column else text + " " * spare
        tail = set_cell_size(text[::-1], width // 2)[::-1]  # Names often differ only at the end.
        return set_cell_size(text, width - width // 2 - 1) + "~" + tail

    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = fit([max(map(cell_len, column)) for column in zip(*cells, strict=True)])
    return [(" " * GAP).join(map(fitted, range(len(row)), row, widths)).rstrip() for row in cells]
