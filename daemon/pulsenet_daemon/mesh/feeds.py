"""How each part of the node tells its neighbours the news.

A feed is an endless generator for one neighbour. It is asked whenever something may have changed,
and gives the messages that are due, so what has been told lives in the generator's own variables.
It is not asked while its last messages are unsent, so a slow neighbour makes no queue grow.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import trio

from pulsenet._format import messages
from pulsenet._format.wire import News
from pulsenet_daemon.p2p.transport import Stream
from pulsenet_daemon.tasks import Changes

Feed = Iterator[Sequence[News]]
T = TypeVar("T")


class Topic:
    """Feeds that follow the same changes. One task polls them all, as most have no news."""

    def __init__(self, changes: Changes, pause: Callable[[], float]) -> None:
        # A pause after each send turns a burst of changes into one message.
        self._changes, self._pause = changes, pause
        self._idle: dict[trio.Event, Sequence[Feed]] = {}
        self._due: dict[trio.Event, list[News] | Exception] = {}

    async def run(self) -> None:
        while True:
            changed = self._changes.upcoming
            for wake, feeds in list(self._idle.items()):
                news: list[News] | Exception
                try:
                    news = _ask(feeds)
                except Exception as error:  # A bug must end only that neighbour's link.
                    news = error
                if news:
                    del self._idle[wake]
                    self._due[wake] = news
                    wake.set()
            await changed.wait()

    async def tell(self, feeds: Sequence[Feed], stream: Stream, speaking: trio.Lock) -> None:
        while True:
            news = _ask(feeds) or await self._next_news(feeds)
            async with speaking:
                for message in news:
                    await stream.send(messages.encode(message))
            await trio.sleep(self._pause())

    async def _next_news(self, feeds: Sequence[Feed]) -> list[News]:
        self._idle[wake := trio.Event()] = feeds
        try:
            await wake.wait()
            if isinstance(news := self._due[wake], Exception):
                raise news
            return news
        finally:
            self._idle.pop(wake, None)
            self._due.pop(wake, None)


def on_change(make: Callable[[], News], told: News | None = None) -> Feed:
    """A feed of a value's changes. `told` is what the neighbour assumes at first."""
    while True:
        before, told = told, make()
        yield [] if told == before else [told]


def batches(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[first : first + size]) for first in range(0, len(items), size)]


def _ask(feeds: Sequence[Feed]) -> list[News]:
    return [message for feed in feeds for message in next(feed)]
