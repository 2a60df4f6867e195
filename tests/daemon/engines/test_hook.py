"""A version counts as served only once the engine has taken it. A function stands in for one."""

import logging
import os
from types import SimpleNamespace

import pytest
import trio

from checkpoints import files_of, flip_byte
from pulsenet import PulsenetError, WaitTimeoutError
from pulsenet._format import control
from pulsenet_daemon.engines.hook import run_hook
from system.node.cluster import ask, wait
from system.node.scenes import SHARD, copy_of


class Engine:
    def __init__(self):
        self.seconds, self.is_broken, self.loaded = 0, False, []

    async def __call__(self, command, timeout, record, path, lease):
        await trio.sleep(self.seconds)
        if self.is_broken:
            raise PulsenetError("It is out of memory.")
        self.loaded.append((record.version, files_of(path)))


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr("pulsenet_daemon.engines.hook.run_hook", engine := Engine())
    return engine


async def serving_one(cluster):
    trainer, peer = await cluster.trainer(), await cluster.peer(hook="load")
    await cluster.publish(trainer)
    await cluster.expect(peer)
    return trainer, peer


async def test_a_failed_switch_is_not_served_is_retried_and_holds_nobody_else_up(
    cluster, autojump_clock, engine
):
    trainer, peer = await serving_one(cluster)
    engine.is_broken = True
    await cluster.publish(trainer)
    cluster.network.cut("trainer", "beyond")
    await cluster.expect(await cluster.peer("beyond", via=["peer"]))
    status = peer.status()
    assert (status.state, status.version, status.serving) == ("stuck", 2, None)
    for node, fleet in (peer, None), (trainer, 1):
        with pytest.raises(WaitTimeoutError, match="out of memory"):
            await wait(node, 2, fleet)
    engine.is_broken = False
    await wait(trainer, 2, fleet=1, timeout=40)
    assert (peer.status().state, peer.status().serving) == ("current", 2)


async def test_a_slow_switch_keeps_its_version_whole_and_then_skips_to_the_newest(
    cluster, autojump_clock, engine
):
    trainer, peer = await serving_one(cluster)
    engine.seconds = 20
    await cluster.publish(trainer, steps=4, pause=3)
    status = peer.status()
    assert (status.state, status.version, status.serving) == ("syncing", 5, 1)
    assert (await ask(peer, control.Locate(None, None, patient=False))).record.version == 5
    assert await wait(peer, 2, timeout=30) == 2
    assert await wait(peer, timeout=30) == 5
    assert engine.loaded == [(version, cluster.published[version]) for version in (1, 2, 5)]


async def test_a_repaired_copy_is_loaded_again(cluster, autojump_clock, engine):
    _, peer = await serving_one(cluster)
    flip_byte(copy_of(peer) / SHARD)
    await trio.sleep(3)
    assert engine.loaded == [(1, cluster.published[1])] * 2


async def test_a_commands_output_becomes_lines_of_the_log(tmp_path, caplog):
    """A child that it leaves behind neither holds the switch up, nor loses its own output."""
    os.mkfifo(gate := tmp_path / "gate")
    command = rf"""
        printf 'a %%s\r\n\n10%%\r20%%\n'; printf '\377\n' >&2; printf '%05000d\n' 0
        (timeout 60 cat {gate}; printf ' and unended') &
    """
    record = SimpleNamespace(version=1, step=None, state=b"", labels={})
    caplog.set_level(logging.INFO, "pulsenet")
    with (tmp_path / "lease").open("w") as lease, trio.fail_after(30):
        await run_hook(command, 60, record, tmp_path, lease.fileno())
        await trio.Path(gate).write_text("late")
        while "unended" not in caplog.text:
            await trio.sleep(0.01)
    lines = "a %s", "10%", "20%", r"\xff", "0" * 4096, "0" * 904, "late and unended"
    assert caplog.messages == [f"--exec: {line}" for line in lines]
