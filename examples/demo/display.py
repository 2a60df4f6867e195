"""The live table. Rows and events are appended; a terminal also gets running totals below."""

from statistics import mean
from typing import TYPE_CHECKING, Self

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.rule import Rule
from rich.spinner import Spinner
from rich.table import Column, Table

if TYPE_CHECKING:
    from pulsenet import Published

BAR_WIDTH = 20
TREND_STEPS = 8


class Display:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False)
        self.live = Live(console=self.console, transient=True, refresh_per_second=4)
        self.spinner = Spinner("dots")
        self.patches: list[Published] = []
        self.rewards: list[float] = []

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.update(self.spinner)
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def doing(self, activity: str) -> None:
        self.spinner.update(text=activity)

    def event(self, text: str, style: str = "yellow") -> None:
        self.console.print(text, style=style)

    def first_version(self, published: "Published") -> None:
        self.console.print(_row(str(published.version), None, [published], header=True))

    def step(self, published: "Published", reward: float) -> None:
        self.patches.append(published)
        self.rewards.append(reward)
        self.console.print(_row(str(published.version), reward, [published]))
        so_far = _row("so far", None, self.patches, header=True)
        self.live.update(Group(Rule(style="dim"), so_far, self.spinner))

    def summary(self) -> None:
        self.live.stop()
        self.console.print()
        self.console.print(_row("patches", None, self.patches, header=True))
        count = min(TREND_STEPS, len(self.rewards) // 2)
        first, last = mean(self.rewards[:count]), mean(self.rewards[-count:])
        self.console.print(
            f"Mean reward: {first:.2f} in the first {count} steps, {last:.2f} in the last {count}."
        )


def _row(
    label: str, reward: float | None, versions: list["Published"], header: bool = False
) -> Table:
    """One row that adds up some versions. The widths are fixed so that rows line up."""
    patch_bytes = sum(version.patch_bytes for version in versions)
    dense_bytes = sum(version.dense_bytes for version in versions)
    changed = mean(version.changed / version.total for version in versions)
    table = Table(
        Column("version", width=7, justify="right"),
        Column("reward", width=5 + BAR_WIDTH, style="cyan"),
        Column("changed", width=7, justify="right"),
        Column("patch", width=9, justify="right"),
        Column("full sync", width=9, justify="right"),
        Column("smaller", width=7, justify="right", style="green"),
        box=None,
        show_header=header,
    )
    table.add_row(
        label,
        "" if reward is None else f"{reward:.2f} {'#' * round(reward * BAR_WIDTH)}",
        f"{changed:.2%}",
        decimal(patch_bytes),
        decimal(dense_bytes),
        f"{dense_bytes / patch_bytes:.1f}x",
    )
    return table
