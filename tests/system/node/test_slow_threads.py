"""The node goes on while a thread is slow, so what the thread found may be out of date."""

import trio

from checkpoints import files_of
from pulsenet._checkpoint.folder import Folder
from pulsenet._format import control
from system.node.cluster import ask
from system.node.scenes import following


def answer_late(monkeypatch, function, seconds):
    """The next job that is this method does its work at once, and its caller hears later."""
    run_sync, delays = trio.to_thread.run_sync, [seconds]

    async def slowly(work, *arguments, **options):
        result = await run_sync(work, *arguments, **options)
        if delays and getattr(work, "__func__", None) is function:
            await trio.sleep(delays.pop())
        return result

    monkeypatch.setattr(trio.to_thread, "run_sync", slowly)


async def test_a_client_is_not_sent_to_a_copy_that_was_reused_meanwhile(
    cluster, autojump_clock, monkeypatch
):
    trainer, peer = await following(cluster)
    answer_late(monkeypatch, Folder.stamps, seconds=3)
    cluster.nursery.start_soon(cluster.publish, trainer, 3)
    located = await ask(peer, control.Locate(None, None, patient=False))
    assert len(cluster.published) == 6
    assert files_of(located.path) == cluster.published[located.record.version]
