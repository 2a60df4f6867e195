import pytest
import trio
from trio.testing import MockClock

from node.cluster import Cluster


@pytest.fixture
async def cluster(tmp_path, nursery, monkeypatch):
    """Real nodes on the in-memory network. Blocking work runs inline, so that no time passes."""
    assert isinstance(trio.lowlevel.current_clock(), MockClock), "also ask for autojump_clock"

    async def run_inline(work, *arguments, limiter=None):
        await trio.lowlevel.checkpoint()
        return work(*arguments)

    async def fail_if_hung():
        await trio.sleep(1200)
        raise TimeoutError("the test hung")

    monkeypatch.setattr(trio.to_thread, "run_sync", run_inline)
    monkeypatch.setattr(trio.from_thread, "check_cancelled", lambda: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    nursery.start_soon(fail_if_hung)
    return Cluster(tmp_path, nursery)
