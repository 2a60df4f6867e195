"""Publish a client's checkpoint, after the base model if the trainer was given one."""

import logging
from collections.abc import Mapping

import trio

from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format import control
from pulsenet._format.record import Signed, check_labels
from pulsenet._rules.surprises import surprises
from pulsenet._store import publishing
from pulsenet_daemon.node import Node
from pulsenet_daemon.work import explained

log = logging.getLogger("pulsenet.node")


async def publish(
    node: Node, secret: bytes, request: control.Publish, descriptors: Mapping[str, int]
) -> control.Publication:
    async with node.publishing:
        await _publish_base(node, secret)
        return await _publish(node, secret, request, {**node.companions, **descriptors})


async def start(node: Node, secret: bytes) -> None:
    if node.settings.base and node.replica.store.chain.highest:
        log.info(
            "Version 1 is published already, so --base only supplies files such as the config."
        )
    async with node.publishing:
        try:
            with explained():
                await _publish_base(node, secret)
        except PulsenetError as error:
            log.error("The base is not published, and the next publish will try again: %s", error)


async def _publish_base(node: Node, secret: bytes) -> None:
    if node.settings.base and not node.replica.store.chain.highest:
        with open_all(select(node.settings.base).files) as descriptors:
            await _publish(node, secret, control.Publish([], None, {}), descriptors)


async def _publish(
    node: Node, secret: bytes, request: control.Publish, descriptors: Mapping[str, int]
) -> control.Publication:
    replica = node.replica
    source = await trio.to_thread.run_sync(Source, descriptors)
    if not source.layout.tensors:
        raise PulsenetError("The checkpoint has no tensors. Save the model again.")
    offer = publishing.Offer(source, request.step, check_labels(request.labels))

    def work(on_progress: OnProgress) -> Signed:
        if newest > replica.store.chain.highest:
            raise PulsenetError(
                f"A peer knows of version {newest}, which this trainer lacks, so publishing "
                "would fork the chain. Check that no other trainer uses this key."
            )
        return publishing.publish(replica, secret, offer, node.settings.anchor_every, on_progress)

    newest = node.heads.newest or 0
    before = replica.copy.folder.manifest.layout if replica.copy else None
    signed = await node.reconciler.publish(work)
    log.info("Version %d is published.", signed.version)
    await node.transport.announce(signed.encoded)
    notes = surprises(before, source.layout) + ([node.conflict] if node.conflict else [])
    return control.Publication(signed.record, notes)
