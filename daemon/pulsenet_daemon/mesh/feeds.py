"""How each part of the node tells one neighbour its news.

A feed is an endless generator. It is asked whenever something may have changed, and gives the
messages that are due, so what a neighbour has been told lives in the generator's own variables.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pulsenet._format.wire import News

Feed = Iterator[Sequence[News]]
T = TypeVar("T")


def on_change(make: Callable[[], News], told: News | None = None) -> Feed:
    """`told` is what a neighbour takes for granted until it hears otherwise."""
    while True:
        before, told = told, make()
        yield [] if told == before else [told]


def batches(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[first : first + size]) for first in range(0, len(items), size)]
