"""Situations that several files of tests begin with, and ways to look into a node."""

from pathlib import Path

import trio

SHARD = "model-00001-of-00002.safetensors"


async def following(cluster, steps=3, **settings):
    trainer, peer = await cluster.trainer(**settings), await cluster.peer()
    await cluster.publish(trainer, steps=steps)
    await cluster.expect(peer)
    await trio.sleep(1)
    return trainer, peer


def copy_of(node):
    return Path(node.status().path)


def stored(node, kind):
    return sorted(filter(Path.is_file, (node.settings.data_dir / "store" / kind).rglob("*")))
