"""What each path answers."""

import json
import time
from http import HTTPStatus
from importlib.resources import files
from itertools import islice

import trio

from pulsenet._format import control
from pulsenet_daemon.status import metrics, summary
from pulsenet_daemon.status.reporter import Reporter
from pulsenet_daemon.status.web.page import page
from pulsenet_daemon.status.web.server import Reply, plain
from pulsenet_daemon.sync.journal import VERSIONS_KEPT

_ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}


class Routes:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # What costs more with the fleet's size takes turns, so that the node's own work goes on.
        self._turn = trio.Lock()
        self._assets = {
            f"/{name}": Reply(files(__package__).joinpath(name).read_bytes(), kind)
            for name, kind in _ASSETS.items()
        }

    async def answer(self, path: str) -> Reply:
        reporter = self._reporter
        match path:
            case "/healthz":
                return plain("ok")
            case "/readyz":
                if unready := reporter.health.unreadiness():
                    return plain(control.printable(unready), HTTPStatus.SERVICE_UNAVAILABLE)
                return plain("ok")
            case "/metrics":
                async with self._turn:
                    return Reply(metrics.exposition(reporter), metrics.CONTENT_TYPE)
            case "/status":
                await reporter.mesh.roster.gather()
                async with self._turn:
                    fields = summary.fields(reporter.status())
                    return Reply(f"{json.dumps(fields)}\n".encode(), "application/json")
            case "/":
                await reporter.mesh.roster.gather()
                async with self._turn:
                    return Reply(await self._page(), "text/html; charset=utf-8")
        paths = "Not found. There are /, /status, /metrics, /healthz and /readyz."
        return self._assets.get(path) or plain(paths, HTTPStatus.NOT_FOUND)

    async def _page(self) -> bytes:
        reporter = self._reporter
        newest = islice(reporter.replica.store.chain.history(), VERSIONS_KEPT)
        records = await trio.to_thread.run_sync(lambda: [*newest])
        return page(reporter.status(), reversed(records), reporter.journal.entries, time.time())
