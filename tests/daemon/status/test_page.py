"""The page in headless Chromium, from the real server, of statuses made by hand."""

import socket
import threading
from types import SimpleNamespace

import pytest
import trio

from daemon.status.browser import CHROMIUM, browser
from daemon.status.samples import AWKWARD_AS_TEXT, NOW, awkward, peer, status, thousand
from pulsenet_daemon.status.web import server
from pulsenet_daemon.status.web.page import page
from pulsenet_daemon.status.web.routes import Routes
from pulsenet_daemon.sync.journal import Entry

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

RECORDS = [SimpleNamespace(version=n, patch=n > 1, patch_bytes=n * 1000) for n in range(1, 10)]
ENTRIES = [Entry(n, {"fetch": 900 if n == 1 else 0.3, "build": 0.1}) for n in range(1, 10)]


@pytest.fixture(scope="module")
def site():
    """It shows `site.node`, or fails if that is None."""
    site, assets, done = SimpleNamespace(node=None), Routes(None), threading.Event()

    async def answer(path):
        if path != "/":
            return await assets.answer(path)
        if not (node := site.node):
            return server.plain("The proxy finds no node.", 502)
        return server.Reply(page(node, RECORDS, ENTRIES, NOW), "text/html; charset=utf-8")

    async def serve(listener):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.serve, listener, answer)
            await trio.to_thread.run_sync(done.wait)
            nursery.cancel_scope.cancel()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        site.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        (thread := threading.Thread(target=trio.run, args=(serve, listener))).start()
        yield site
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_the_page_shows_the_verdict_the_laggards_and_the_plots_from_its_own_assets(site, tab):
    site.node = thousand()
    tab.open(site.url)
    assert tab.texts("h1")[0].startswith("3 of 1,000 inference hosts lack version 9")
    assert tab.texts(".name")[:4] == ["z-stuck", "y-far", "x-near", "gpu-0000"]
    assert tab.texts(".fleet h2 small")[0].startswith("25 of 1,000 other members")
    heights = "[...document.querySelectorAll('rect.%s')].map(e => e.getBBox().height)"
    patches, fetches = tab.value(heights % "patch"), tab.value(heights % "fetch")
    assert [each / patches[0] for each in patches] == pytest.approx(
        [version / 2 for version in range(2, 10)], rel=0.01
    )
    assert len(fetches) == 9 and min(fetches) > 10, "the join must not flatten the steps"
    assert "version 9: 9 kB" in tab.texts("g title")
    assert not tab.complaints
    assert tab.requested and all(url.startswith(site.url) for url in tab.requested)


def test_words_from_other_hosts_stay_text(site, tab):
    site.node = awkward()
    tab.open(site.url)
    for place in ".name", ".state", ".reason", ".verdict p":
        assert tab.texts(place) == [AWKWARD_AS_TEXT]
    assert tab.texts("b") == [] and not tab.complaints


def test_long_words_fit_a_phone_in_light_and_dark(site, tab):
    site.node = status(peer("w" * 64, 2, state="s" * 64, reason="w" * 300), name="w" * 64)
    backgrounds = set()
    for scheme in "light", "dark":
        tab.open(site.url, 360, scheme)
        assert tab.value("document.documentElement.scrollWidth") == 360
        backgrounds.add(tab.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_page_says_when_the_node_is_gone_and_follows_it_once_it_is_back(site, tab):
    site.node, is_warning = status(peer()), "document.querySelector('.stale').checkVisibility()"
    tab.open(site.url)
    assert not tab.value(is_warning)
    site.node = None
    tab.until(is_warning)
    assert "has version 9" in tab.texts("h1")[0]
    site.node = status(peer(), head=10, version=10)
    tab.until(f"!{is_warning}")
    assert "lacks version 10" in tab.texts("h1")[0]
